apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  containers:
    - name: main
      image: nginx:1.27
      command:
        - sh
        - -c
        - |
          echo "grüß dich"
          exec nginx
