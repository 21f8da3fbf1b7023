# A Ray cluster on AWS: a CPU head, and GPU workers that exist only while Sluice needs them.
# docs/deploying.md has the steps. Run `ray up cluster.yaml` from this folder.
cluster_name: sluice
max_workers: 6
idle_timeout_minutes: 2  # counted from when Sluice has emptied a node
auth_mode: token

# Ray's default security group allows only SSH, and traffic between the nodes.
provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # must be the zone of the EBS volume sluice-data
  cache_stopped_nodes: false  # a stopped head would keep hold of that volume

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 8}  # with none, any Ray task would start a GPU node
    node_config:
      InstanceType: m6i.2xlarge
      # Put in your region's "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)".
      ImageId: &image ami-REPLACE-ME
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Throughput: 500}}

  # Give each type its accelerator label. A running node finds its own, but until one runs, Ray's
  # autoscaler knows only the labels written here, and would never start the first node.
  l4:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    labels: {ray.io/accelerator-type: L4}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceInitiatedShutdownBehavior: terminate  # for deploy/aws/watch-head.sh
  l40s:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    labels: {ray.io/accelerator-type: L40S}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceInitiatedShutdownBehavior: terminate

# Copied to the head, and from there to each worker. Not the whole checkout, because `ray up` reads
# every file under a mount to hash it, excluded or not, and .venv holds gigabytes.
file_mounts:
  ~/sluice/pyproject.toml: pyproject.toml
  ~/sluice/README.md: README.md
  ~/sluice/LICENSE: LICENSE
  ~/sluice/policies: policies
  ~/sluice/router: router
  ~/sluice/serving: serving
  ~/sluice/configs: configs
  ~/sluice/deploy: deploy
rsync_exclude: [__pycache__]

setup_commands: []  # or Ray's default would install a nightly Ray
head_setup_commands:
  - bash ~/sluice/deploy/aws/install.sh head
worker_setup_commands:
  - bash ~/sluice/deploy/aws/start-watching.sh "$RAY_HEAD_IP"  # the head may be lost during set-up
  - bash ~/sluice/deploy/aws/install.sh worker

# Storage is mounted here, since set-up is skipped on a node that has rebooted or lost its head.
head_start_ray_commands:
  - ray stop
  - bash ~/sluice/deploy/aws/attach-volume.sh sluice-data
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - bash ~/sluice/deploy/aws/start-watching.sh "$RAY_HEAD_IP"  # the head may be a new one
  - bash ~/sluice/deploy/aws/mount-models.sh "$RAY_HEAD_IP"
  - ulimit -n 65536; ray start --address="$RAY_HEAD_IP:6379"
