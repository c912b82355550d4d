# For `ray up`. Set the region and the two instance profiles.
cluster_name: edgeboxes
auth_mode: token
max_workers: 64
idle_timeout_minutes: 2
# Launch all workers at once. The default only doubles their number in each round.
upscaling_speed: 64

# The security group that Ray makes admits SSH and the cluster's own nodes, and nothing else.
provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu
docker:
  image: rayproject/ray:2.61.0-py311-cpu
  container_name: ray

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 } # It runs the driver and takes no tasks.
    node_config:
      InstanceType: m6i.xlarge
      # Ubuntu 24.04 with Docker, which EC2 resolves for the region. Ray's default is Ubuntu 18.04.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      # infra/iam-policy.json, and the rights to start and stop workers, to pass them their role,
      # and to call ssm:GetParameters for the ImageId.
      # With no profile here, Ray would make one with full access to S3 and EC2.
      IamInstanceProfile: { Name: edgeboxes-head }
      BlockDeviceMappings:
        - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 256, VolumeType: gp3 } }
  spot:
    min_workers: 0
    max_workers: 64
    resources: {}
    node_config:
      InstanceType: c6i.4xlarge
      ImageId: *image
      InstanceMarketOptions: { MarketType: spot }
      IamInstanceProfile: { Name: edgeboxes-worker } # infra/iam-policy.json alone.

# The image has Ray, and the job brings the rest in its runtime environment.
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  # `ray dashboard` reaches the dashboard through SSH.
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
