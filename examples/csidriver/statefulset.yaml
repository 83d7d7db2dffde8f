# For "make cluster", whose default StorageClass is on this driver. Delete the pod, and its count goes on.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: counter
spec:
  selector:
    matchLabels: {app: counter}
  template:
    metadata:
      labels: {app: counter}
    spec:
      containers:
        - name: main
          image: nodekit.test/busybox:1
          command:
            - sh
            - -c
            - |
              trap 'exit 0' TERM
              date >>/data/starts
              echo "start number $(wc -l </data/starts)"
              while :; do sleep 3600 & wait; done
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 64Mi}
