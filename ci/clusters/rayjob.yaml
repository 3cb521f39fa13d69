# A cluster for one run. The image is yours: torch, Triton, a C compiler, the project in /project, and kernelgate
# with its extras ray-job and s3.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: kernelgate
spec:
  entrypoint: >-
    kernelgate perf --manifest /project/suites/manifest.toml
    --address auto --gpu H100 --wait 900 --store s3://example-bucket/kernelgate
  shutdownAfterJobFinishes: true
  activeDeadlineSeconds: 7200
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # KubeRay 1.5.1 or later makes a token, and gives it to every pod
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # it runs the driver, and no case
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: head
              image: registry.example.com/kernelgate:latest
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: h100
        replicas: 1
        minReplicas: 0
        maxReplicas: 4
        rayStartParams:
          resources: '"{\"accelerator_type:H100\": 1}"'  # so that the autoscaler knows before a pod exists
        template:
          spec:
            automountServiceAccountToken: false  # the project's code runs here
            nodeSelector:
              nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
            containers:
              - name: worker
                image: registry.example.com/kernelgate:latest
                env:
                  - {name: RAY_worker_niceness, value: "0"}
                resources:
                  limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "1"}
