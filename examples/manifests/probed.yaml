# A web server that runs at once, but is ready only when its page appears three seconds later.
apiVersion: v1
kind: Pod
metadata:
  name: probed
spec:
  containers:
    - name: web
      image: nodekit.test/busybox:1
      command:
        - sh
        - -c
        - |
          trap 'exit 0' TERM
          httpd -f -p 8080 -h /tmp &
          sleep 3
          echo ready >/tmp/index.html
          wait
      ports:
        - name: http
          containerPort: 8080
      readinessProbe:
        httpGet:
          path: /index.html
          port: http
        periodSeconds: 1
      livenessProbe:
        tcpSocket:
          port: http
        initialDelaySeconds: 5
