# Runs a search on Kubernetes, with KubeRay 1.5.1 or newer: `kubectl apply -f cluster/rayjob.yaml`.
# This file has never been launched. Edit the lines marked EDIT, and see docs/cluster.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: svtr-tune
spec:
  entrypoint: >-
    python /project/experiments/svtr_tune.py storage=/shared/runs
    cluster.autoscale=true cluster.device=gpu
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions: {mode: token}
    headGroupSpec:
      # KubeRay submits the job through the dashboard, so the dashboard listens inside the
      # Kubernetes cluster, protected by the token. Nothing is exposed outside the cluster.
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - &container
              name: ray
              image: my-images/raytrain-ocr:0.3.0  # EDIT: build it from cluster/Dockerfile.
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: [{name: shared, mountPath: /shared}]
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: raytrain-ocr}  # EDIT: must be ReadWriteMany.
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - <<: *container
                resources:
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
            volumes: *volumes
