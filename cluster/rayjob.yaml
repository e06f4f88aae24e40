# For KubeRay 1.6 or newer. Set the image and the bucket, then: kubectl apply -f cluster/rayjob.yaml
# KubeRay makes the token. The head's service can be reached only from inside Kubernetes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raydl
spec:
  entrypoint: >-
    python -m examples.multi_node --data s3://YOUR_BUCKET/photos --storage s3://YOUR_BUCKET/runs
    --gpu --workers 2 --readers 7
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: &image YOUR_REGISTRY/raydl
              env: &env
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: trainer
                image: *image
                env: *env
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
      # The autoscaler adds these as readers ask for them.
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams:
          resources: '"{\"reader\": 8}"'
        template:
          spec:
            containers:
              - name: readers
                image: *image
                env: *env
                resources:
                  limits: {cpu: "8", memory: 16Gi}
