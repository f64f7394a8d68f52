# A CPU head and autoscaling GPU spot workers on AWS, for `ray up cluster.yaml`.
# It passes Ray's schema, but has not been launched on a cloud. See docs/clusters.md.
# Change the region, YOUR-BUCKET, YOUR-IMAGE-ID, and the instance profiles, which must be allowed to
# use the bucket. Ray's default image has too old a driver for this torch, which needs 580. For AWS's
# current Deep Learning Base image in your region, run
#   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text --name \
#     /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
cluster_name: orchestrator
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false # spot instances cannot be stopped and kept

auth:
  ssh_user: ubuntu

docker:
  container_name: ray
  head_image: rayproject/ray:2.61.0-py311-cpu
  worker_image: rayproject/ray:2.61.0-py311-gpu
  # Only the driver, on the head, talks to MLflow.
  head_run_options:
    - --env=MLFLOW_TRACKING_URI=http://127.0.0.1:5000
    - --volume=/home/ubuntu/mlflow:/home/ray/mlflow

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # it drives the jobs and trains nothing
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: YOUR-IMAGE-ID
      # The head starts the workers, so its role also needs EC2 access and iam:PassRole.
      IamInstanceProfile: {Name: orchestrator-head}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}
  gpu_spot:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1, "accelerator_type:A10G": 1}
    node_config:
      InstanceType: g5.xlarge
      ImageId: YOUR-IMAGE-ID
      InstanceMarketOptions: {MarketType: spot}
      # Workers read the data and write the checkpoints. Ray gives them no role by itself.
      IamInstanceProfile: {Name: orchestrator-worker}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}

initialization_commands:
  - mkdir -p /home/ubuntu/mlflow && chmod 777 /home/ubuntu/mlflow

# Only the dependencies: `orchestrator submit` ships the package itself with each job.
setup_commands:
  - >-
    pip install alembic==1.20.1 boto3 chardet==7.8.0 filelock==4.7.0 jinja2==3.1.6
    loky==3.7.0 matplotlib==3.11.2 mlflow==3.18.2
    numpy==2.4.6 openpyxl==3.1.5 optuna==5.1.0 pandas==3.1.2 pillow==13.0.0 psutil==7.2.2
    pyarrow==26.0.1 pydantic==2.14.4 'ray[train,tune,default]==2.61.0' regex==2026.12.32 requests==2.34.2
    rich==15.0.0 ruamel.yaml==0.19.1 safetensors==0.8.0 scikit-learn==1.9.1 scipy==1.17.1
    sqlalchemy==2.1.10 starlette==1.11.2 threadpoolctl==3.8.0 tomlkit==0.15.3 torch==2.13.0
    torchmetrics==1.9.0 typer==0.29.5 uvicorn==0.58.0 peft==0.22.0 transformers==5.27.1

head_setup_commands: []
worker_setup_commands:
  # A node whose GPU torch cannot use fails here, with the reason.
  - python -c "import torch; torch.ones(1, device='cuda')"

# No node starts without your token, which `ray up` sends along from Ray 2.61 on.
head_start_ray_commands:
  - ray stop
  - >-
    curl -fs http://127.0.0.1:5000/health ||
    (MLFLOW_DISABLE_TELEMETRY=true setsid nohup mlflow server --host 127.0.0.1 --port 5000
    --backend-store-uri sqlite:////home/ray/mlflow/mlflow.db
    --artifacts-destination s3://YOUR-BUCKET/mlflow-artifacts > ~/mlflow/server.log 2>&1 &)
  - >-
    ulimit -n 65536; RAY_AUTH_MODE=token ray start --head --port=6379 --object-manager-port=8076
    --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1
    --disable-usage-stats

worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
    --object-manager-port=8076
