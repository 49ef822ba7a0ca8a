#!/bin/sh
# Runs a command with a home and Spark's settings of its own, under whichever uid the container has.
set -eu

secret=/run/secrets/spark_secret
if [ ! -r "$secret" ] || [ ! -s "$secret" ]; then
    echo "error: uid $(id -u) needs a readable file with Spark's secret at $secret; docker/demo.sh makes one" >&2
    exit 1
fi

# The path is fixed so that `docker compose exec` finds it, and a restarted container has it already.
export HOME=/tmp/home
export SPARK_CONF_DIR="$HOME/conf" SPARK_WORKER_DIR="$HOME/work"
mkdir -p "$SPARK_CONF_DIR"
chmod 700 "$HOME"

# The image's kernels are found only under the name of the processor that they were compiled for.
if [ -n "${KERNEL_CPU:-}" ]; then
    export NUMBA_CPU_NAME="$KERNEL_CPU" NUMBA_CPU_FEATURES=
fi

# As a --conf, the secret would show in ps.
{
    cat /opt/sparkdl/cluster.conf
    printf 'spark.authenticate.secret '
    cat "$secret"
} >"$SPARK_CONF_DIR/spark-defaults.conf"

# Hadoop refuses a uid that has no name.
echo "spark:x:$(id -u):$(id -g)::$HOME:/bin/sh" >"$HOME/passwd"
echo "spark:x:$(id -g):" >"$HOME/group"
export LD_PRELOAD=libnss_wrapper.so NSS_WRAPPER_PASSWD="$HOME/passwd" NSS_WRAPPER_GROUP="$HOME/group"

exec "$@"
