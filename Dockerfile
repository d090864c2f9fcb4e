# One image for the aggregator and the helper. deploy/ has a compose file for each.
FROM python:3.15-slim AS build
WORKDIR /source
COPY . .
RUN python3 -m venv /opt/twocoins \
    && /opt/twocoins/bin/pip install --no-cache-dir --constraint requirements-dev.lock '.[postgres]'

FROM python:3.15-slim
COPY --from=build /opt/twocoins /opt/twocoins
# A new named volume takes this directory's owner.
RUN useradd --uid 10001 --user-group --create-home twocoins \
    && install --directory --owner twocoins --group twocoins --mode 700 /data
ENV PATH=/opt/twocoins/bin:$PATH TWOCOINS_HOST=0.0.0.0 TWOCOINS_HELPER_HOST=0.0.0.0
USER 10001
# The databases and keys are here. No VOLUME: an anonymous one is too easy to lose.
WORKDIR /data
EXPOSE 8470 8471
CMD ["twocoins", "serve"]
