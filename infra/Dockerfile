# From the project's root: docker build --file infra/Dockerfile --tag edgeboxes .
FROM rayproject/ray:2.61.0-py311-cpu

# The image's `ray` user, by number so that Kubernetes can verify that it is not root.
USER 1000
COPY --chown=1000:100 pyproject.toml README.md infra/runtime-env.yaml /tmp/project/
COPY --chown=1000:100 edgeboxes /tmp/project/edgeboxes
# With the versions that the runtime environment pins.
RUN sed -n 's/^  - \(.*==.*\)/\1/p' /tmp/project/runtime-env.yaml >/tmp/project/pins.txt \
    && pip install --no-cache-dir --requirement /tmp/project/pins.txt /tmp/project \
    && edgeboxes --version
