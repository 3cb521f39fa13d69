# ray get-auth-token --generate
# ray up ci/clusters/ray-cluster.yaml
# ray rsync-up ci/clusters/ray-cluster.yaml ./ project/
# ray exec ci/clusters/ray-cluster.yaml 'cd project && kernelgate perf --address auto --gpu H100 --wait 900'
cluster_name: kernelgate
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/kernelgate:latest  # yours: torch, Triton, a C compiler and kernelgate
  container_name: kernelgate
  run_options: [--env=RAY_AUTH_MODE=token]
  worker_run_options: [--shm-size=8g]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs the driver, and no case
    node_config:
      InstanceType: m6i.2xlarge
      # AWS's latest, with Docker and NVIDIA's driver; Ray's default is Ubuntu 18.04. Let the head's role read it from SSM.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
  h100:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 16, GPU: 1, "accelerator_type:H100": 1}
    node_config: {InstanceType: p5.4xlarge, ImageId: *image}
  l4:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 16, GPU: 1, "accelerator_type:L4": 1}
    node_config: {InstanceType: g6.4xlarge, ImageId: *image}

# Every node, and every command that joins the cluster, needs the same token. Whoever has it can run code there.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
