# Every field that has a default is left out at least once.
apiVersion: v1
kind: Pod
metadata:
  name: everything
spec:
  hostNetwork: true
  terminationGracePeriodSeconds: -5
  initContainers:
    - name: setup
      image: busybox
      resources: {limits: {cpu: 100100u}}
    - name: sidecar
      image: registry.example:5000/proxy
      restartPolicy: Always
      ports: [{containerPort: 9000}]
      startupProbe: {grpc: {port: 9000}}
  containers:
    - name: latest
      image: nginx:latest
      ports: [{containerPort: 80}, {containerPort: 53, protocol: UDP}]
      env:
        - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        - {name: CPU, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
        - {name: COMMIT, value: "123e4567"}
      resources: {limits: {cpu: 2, memory: 1Gi, example.com/gpu: 1}, requests: {cpu: 500m}}
      livenessProbe: {httpGet: {port: 80}}
      readinessProbe: {exec: {command: ["true"]}, periodSeconds: 2}
      lifecycle: {postStart: {httpGet: {port: 80}}, preStop: {httpGet: {port: 80}}}
    - name: digest
      image: nginx@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
    - name: both
      image: nginx:latest@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
    - name: unparsable
      image: Not/An:Image:Name
  volumes:
    - name: bare
    - {name: host, hostPath: {path: /etc}}
    - {name: info, downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]}}
    - name: projected
      projected: {sources: [{downwardAPI: {items: [{path: name, fieldRef: {fieldPath: metadata.name}}]}}]}
