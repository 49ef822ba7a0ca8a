# demo.sh sets the variables.
x-spark: &spark
  image: ${DEMO_IMAGE:-sparkdl-criteria-demo}
  # The image is built here. One of that name in a registry would be a stranger's.
  pull_policy: never
  user: ${DEMO_USER:-10001:10001}
  secrets: [spark_secret]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  # Reaps the Python workers that an executor leaves behind.
  init: true

x-health-timing: &health-timing
  interval: 2s
  timeout: 10s
  retries: 3
  start_period: 3m

x-worker: &worker
  <<: *spark
  # With one core each, the job's two training tasks cannot land on the same worker.
  command: spark-class org.apache.spark.deploy.worker.Worker --cores 1 --memory 1g spark://master:7077
  depends_on:
    master: {condition: service_healthy}
  healthcheck:
    <<: *health-timing
    # A worker shows the master's address only once the master has accepted it.
    test: curl -fsS http://localhost:8081/json/ | grep -q 'spark://master:7077'

services:
  master:
    <<: *spark
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: [BASE_IMAGE, KERNEL_CPU]
    hostname: master
    command: spark-class org.apache.spark.deploy.master.Master --host master
    ports: ["127.0.0.1:${DEMO_UI_PORT:-8080}:8080"]
    healthcheck:
      <<: *health-timing
      test: curl -fsS http://localhost:8080/json/ | grep -q '"status" *:.*"ALIVE"'

  worker-1:
    <<: *worker
    hostname: worker-1

  worker-2:
    <<: *worker
    hostname: worker-2

  # replace-worker.sh starts it in the place of worker-2.
  worker-3:
    <<: *worker
    hostname: worker-3

  submit:
    <<: *spark
    hostname: submit
    # The job waits for both executors, so that a run with --min-workers starts with two.
    command: >-
      spark-submit --master spark://master:7077
      --conf spark.driver.host=submit
      --conf spark.cores.max=2
      --conf spark.scheduler.minRegisteredResourcesRatio=1
      --conf spark.scheduler.maxRegisteredResourcesWaitingTime=3m
      --conf spark.ui.enabled=false
      jobs/train_tagger.py ${DEMO_JOB:---workers 2 --out /out}
    volumes:
      - type: bind
        source: ${DEMO_OUT:?run docker/demo.sh}
        target: /out
    depends_on:
      worker-1: {condition: service_healthy}
      worker-2: {condition: service_healthy}

secrets:
  spark_secret:
    file: ${DEMO_SECRET_FILE:?run docker/demo.sh}
