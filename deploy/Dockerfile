# One image for the server, the agents and the acquirer. Build it from the top of the repository:
#   docker build --file deploy/Dockerfile --tag slacktide .

# Any image with bash, useradd, libstdc++, and Python 3.11 or later with its venv module.
# Put your tasks' programs in it. `make cluster` takes it from SLACKTIDE_BASE.
ARG BASE=python:3.12-slim
# To build with no network: an image that holds nothing but wheels. `make cluster` takes it from
# SLACKTIDE_WHEELHOUSE. Make one with the Python version and the processor that the base has:
#   python3 -m pip download --dest /tmp/wheels -r requirements/run.txt -r deploy/requirements.txt hatchling
#   tar -C /tmp/wheels -c . | docker import - slacktide-wheels
ARG WHEELHOUSE=no-wheels

FROM scratch AS no-wheels
# A stage with no file at all cannot be copied from.
COPY deploy/requirements.txt /

FROM ${WHEELHOUSE} AS wheels

FROM ${BASE} AS libraries
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY --from=wheels / /wheels
RUN python3 -m venv /opt/slacktide && if ls /wheels/*.whl >/dev/null 2>&1; then \
        printf '[install]\nno-index = true\nfind-links = /wheels\n' >/etc/pip.conf; fi
WORKDIR /source
COPY requirements/run.txt requirements/
COPY deploy/requirements.txt deploy/
# The import fails the build on a base that lacks a system library.
RUN /opt/slacktide/bin/pip install --quiet -r requirements/run.txt -r deploy/requirements.txt && \
    /opt/slacktide/bin/python -c "import grpc, numpy"

FROM libraries AS program
COPY . .
RUN /opt/slacktide/bin/pip install --quiet --no-deps --no-warn-script-location --root /program .

FROM ${BASE}
# A new volume takes its owner from the folder that it covers.
RUN useradd --uid 7450 --user-group --create-home slacktide && \
    install -d -o slacktide -g slacktide -m 700 /var/lib/slacktide /var/lib/slacktide-node
COPY --from=libraries /opt/slacktide /opt/slacktide
COPY --from=program /program /
ENV PATH=/opt/slacktide/bin:$PATH SLACKTIDE_HOME=/var/lib/slacktide
USER 7450:7450
WORKDIR /home/slacktide
EXPOSE 7450 7460 7470
# The init reaps orphans. It signals only its child, since an agent stops its tasks by itself.
ENTRYPOINT ["dumb-init", "--single-child", "--", "slacktide"]
CMD ["--help"]
