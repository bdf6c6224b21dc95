# Captions Visual Genome on KubeRay: kubectl apply -f manifests/clusters/rayjob.yaml
# Set the image (see the Dockerfile), and a ReadWriteMany volume claim that holds data/ and takes out/.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ovd-captions
spec:
  # --nodes counts the head too. A retried job continues from its finished units.
  entrypoint: ovd-pipeline captions vg_dedup --data /ovd/data --out /ovd/out/vg_dedup --address auto --nodes 5
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # KubeRay makes a secret and gives it to every pod
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # it plans, and runs no units
      template:
        spec:
          # A new volume belongs to root. This lets the image's user write to it.
          securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
          containers:
            - name: head
              image: ovdkit
              resources:
                limits: {cpu: "2", memory: 12Gi}
              volumeMounts:
                - {name: storage, mountPath: /ovd}
          volumes:
            - name: storage
              persistentVolumeClaim: {claimName: ovd-storage}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
            containers:
              - name: worker
                image: ovdkit
                resources:
                  limits: {cpu: "12", memory: 32Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - {name: storage, mountPath: /ovd}
            volumes:
              - name: storage
                persistentVolumeClaim: {claimName: ovd-storage}
