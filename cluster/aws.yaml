# For Ray's cluster launcher, from a machine inside the VPC. Fill in each YOUR_..., then:
#
#   ray get-auth-token --generate
#   ray up cluster/aws.yaml
#   ray exec cluster/aws.yaml "python -m examples.multi_node --gpu \
#     --data s3://YOUR_BUCKET/photos --storage s3://YOUR_BUCKET/runs"
#
# Without a security group of your own, Ray makes one that opens SSH to the world. Yours should
# admit only its own members, and SSH from the machine that launches.
cluster_name: raydl
max_workers: 10

provider:
  type: aws
  region: YOUR_REGION
  use_internal_ips: true

auth:
  ssh_user: ubuntu
  # Of YOUR_KEY_PAIR. Without it, Ray makes a key pair of its own and ignores KeyName.
  ssh_private_key: YOUR_PRIVATE_KEY_FILE

docker:
  image: YOUR_REGISTRY/raydl
  container_name: ray
  run_options:
    - --ulimit nofile=65536:65536
    # Ray picks NVIDIA's runtime on nodes with a GPU, but that shows no GPU without this.
    - --env NVIDIA_VISIBLE_DEVICES=all
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env RAY_AUTH_MODE=token
    - --env RAY_AUTH_TOKEN_PATH=/tmp/ray-token/auth_token

file_mounts:
  /tmp/ray-token: ~/.ray

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.xlarge
      <<: &private
        ImageId: YOUR_AMI_WITH_DOCKER_AND_NVIDIA_DRIVERS
        KeyName: YOUR_KEY_PAIR
        SubnetIds: [YOUR_PRIVATE_SUBNET]
        SecurityGroupIds: [YOUR_SECURITY_GROUP]
        IamInstanceProfile: {Name: YOUR_INSTANCE_PROFILE}
        BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 150}}]
  gpu:
    min_workers: 2
    max_workers: 2
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      <<: *private
  # The autoscaler adds these as readers ask for them.
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16, reader: 16}
    node_config:
      InstanceType: c7a.4xlarge
      <<: *private

setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  # `ray up` exports the launching machine's choice of usage statistics. The flag overrides it.
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
