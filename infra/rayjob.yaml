# A KubeRay job that brings its own cluster. Set the image, the addresses and the node labels.
# It needs KubeRay 1.5.1 or later, for `authOptions`.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: edgeboxes
spec:
  entrypoint: edgeboxes run s3://my-images/photos s3://my-proposals/photos
  # Each retry gets a new cluster, and resumes from the finished shards.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  # This pod follows the job's log, and losing it can fail the job, so it stays off spot nodes.
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      nodeSelector:
        eks.amazonaws.com/capacityType: ON_DEMAND
      securityContext:
        runAsNonRoot: true
      containers:
        - name: ray-job-submitter
          image: registry.example.com/edgeboxes:0.3.0
          resources:
            requests: { cpu: 500m, memory: 200Mi }
            limits: { cpu: "1", memory: 1Gi }
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 60
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # The head runs the driver and takes no tasks.
      template:
        spec:
          # Give this service account the role that has infra/iam-policy.json.
          serviceAccountName: edgeboxes
          nodeSelector:
            eks.amazonaws.com/capacityType: ON_DEMAND
          securityContext:
            runAsNonRoot: true
          containers:
            - name: ray-head
              image: registry.example.com/edgeboxes:0.3.0
              resources:
                requests: { cpu: "4", memory: 16Gi, ephemeral-storage: 50Gi }
                limits: { cpu: "4", memory: 16Gi }
    workerGroupSpecs:
      - groupName: spot
        replicas: 0
        minReplicas: 0
        maxReplicas: 64
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: edgeboxes
            nodeSelector:
              eks.amazonaws.com/capacityType: SPOT
            securityContext:
              runAsNonRoot: true
            containers:
              - name: ray-worker
                image: registry.example.com/edgeboxes:0.3.0
                resources:
                  requests: { cpu: "15", memory: 24Gi }
                  limits: { cpu: "15", memory: 24Gi }
