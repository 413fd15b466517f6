# A Ray cluster on hosts that you reach by SSH. Fill in the addresses and the user, then:
#   ray up cluster/ray-ssh.yaml
#   ray exec cluster/ray-ssh.yaml 'cd /results && collector sweep --arch gfx942 --address auto'
cluster_name: kernel-oracle

# `ray up` makes a token in ~/.ray/auth_token, and copies it to every node.
auth_mode: token

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS_1, WORKER_ADDRESS_2]

auth:
  ssh_user: YOUR_USER
  # Copied to the head node, which starts the workers. Use a key made for this cluster.
  ssh_private_key: ~/.ssh/kernel-oracle

docker:
  # Built from cluster/Dockerfile.rocm, and present on every host. For NVIDIA, use kernel-oracle:cuda and
  # put `--gpus all` in place of the two devices.
  image: kernel-oracle:rocm
  container_name: kernel-oracle
  pull_before_run: false
  run_options:
    - --device=/dev/kfd
    - --device=/dev/dri
    - --ulimit nofile=65536:65536
    # The container is removed by `ray down`; results and compiled kernels are not.
    - --volume kernel-oracle-results:/results
    - --volume kernel-oracle-cache:/root/.cache

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
