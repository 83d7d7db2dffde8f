# The smallest useful pod. "make run" builds its image from the distribution's busybox.
apiVersion: v1
kind: Pod
metadata:
  name: hello
spec:
  containers:
    - name: main
      image: nodekit.test/busybox:1
      command:
        - sh
        - -c
        - |
          trap 'exit 0' TERM
          while :; do echo "hello from $HOSTNAME"; sleep 10 & wait; done
