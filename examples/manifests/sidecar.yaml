# An init container writes a page, a sidecar serves it, and the main container fetches it.
# Each starts only when the one before has finished or, for the sidecar, passed its startup probe.
apiVersion: v1
kind: Pod
metadata:
  name: sidecar
spec:
  initContainers:
    - name: setup
      image: nodekit.test/busybox:1
      command: [sh, -c, "echo 'written by the init container' >/site/index.html"]
      volumeMounts:
        - name: site
          mountPath: /site
    - name: server
      image: nodekit.test/busybox:1
      restartPolicy: Always
      command: [sh, -c, "trap 'exit 0' TERM; httpd -f -p 8080 -h /site & wait"]
      startupProbe:
        httpGet:
          port: 8080
        periodSeconds: 1
        failureThreshold: 30
      volumeMounts:
        - name: site
          mountPath: /site
          readOnly: true
  containers:
    - name: main
      image: nodekit.test/busybox:1
      command:
        - sh
        - -c
        - |
          trap 'exit 0' TERM
          while wget -qO- http://127.0.0.1:8080/; do sleep 10 & wait; done
  volumes:
    - name: site
      emptyDir: {}
