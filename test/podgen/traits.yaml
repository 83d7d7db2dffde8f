# The plots and traits from which pods are made. This is a Go template, in which "pick" gives one
# of its arguments at random, and .Port is a number that only this pod has. Package podgen
# describes the keys, and what the pods expect of their cluster.

plots:
- {name: runs, weight: 14, until: {ready: true}}
- name: is debugged
  weight: 2
  debug: {targetContainerName: {{pick "main" `""`}}}
  until: {ready: true}
- name: completes
  weight: 2
  excludes: [probes, handlers, restart rules, other]
  spec: {restartPolicy: {{pick "Never" "OnFailure"}}}
  main: {args: ["echo output"]}
  until: {phase: Succeeded}
- name: fails
  weight: 2
  excludes: [probes, handlers, restart rules, other, termination message]
  spec: {restartPolicy: Never}
  main: {args: ["echo output; {{pick "true" "echo last words >/dev/termination-log"}}; exit 3"], terminationMessagePolicy: {{pick "File" "FallbackToLogsOnError"}}}
  until: {phase: Failed}
- name: crashes
  excludes: [probes, handlers, restart rules]
  main: {args: ["exit 3"]}
  until: {waiting: CrashLoopBackOff, event: BackOff}
  unsteady: true
- name: waits for its gate
  excludes: [probes]
  spec: {readinessGates: [{conditionType: example.com/open}]}
  until: {phase: Running}
- name: lacks its command
  excludes: [probes, handlers, restart rules, other]
  spec: {restartPolicy: Never}
  main: {command: [/absent]}
  until: {phase: Failed, event: Failed}
- name: lacks a key
  main: {env: [{name: ABSENT, valueFrom: {secretKeyRef: {name: secret, key: absent}}}]}
  until: {waiting: CreateContainerConfigError, event: Failed}
- name: lacks its image
  excludes: [pull policy]
  main: {image: "127.0.0.1:1/absent:1", imagePullPolicy: Never}
  until: {waiting: ErrImageNeverPull, event: ErrImageNeverPull}
- name: can't pull
  excludes: [pull policy]
  main: {image: "127.0.0.1:1/absent:1"}
  until: {waiting: ImagePullBackOff, event: BackOff}
  unsteady: true
- name: must not be root
  excludes: [users, own user]
  main: {securityContext: {runAsNonRoot: true}}
  until: {waiting: CreateContainerConfigError, event: Failed}
- name: is refused
  excludes: [placement, resources, pod resources, sysctls, AppArmor, host IPC]
  spec: {{pick
    "{nodeSelector: {absent: label}}"
    "{securityContext: {sysctls: [{name: kernel.msgmax, value: '9000'}]}}"
    "{resources: {requests: {cpu: '1000'}}}"}}
  until: {phase: Failed}
- name: runs out of time
  excludes: [probes, handlers]
  spec: {activeDeadlineSeconds: 1}
  until: {phase: Failed, event: DeadlineExceeded}
  unsteady: true
- name: is deleted before it starts
  spec: {volumes: [{name: absent, configMap: {name: absent}}]}
  main: {volumeMounts: [{name: absent, mountPath: /absent}]}
  deleteAfter: FailedMount
  until: {phase: Failed}
  unsteady: true

# These need a server or a driver that the test bed lacks, so both agents must leave the pod waiting.
- name: waits for a volume
  weight: 3
  spec:
    volumes:
    - name: far
      {{pick
        "nfs: {server: 127.0.0.1, path: /export, readOnly: true}"
        `iscsi: {targetPortal: 127.0.0.1, portals: [127.0.0.2], iqn: 'iqn.2026-01.example:disks', lun: 1, iscsiInterface: default, fsType: ext4,
          readOnly: true, initiatorName: 'iqn.2026-01.example:pod', chapAuthDiscovery: true, chapAuthSession: true, secretRef: {name: absent}}`
        "fc: {targetWWNs: [500a0981891b8dc5], lun: 1, fsType: ext4, readOnly: true}"
        "fc: {wwids: [3600a0980000000000000000000000001]}"
        "ephemeral: {volumeClaimTemplate: {spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}}"
        "awsElasticBlockStore: {volumeID: vol-1, fsType: ext4, partition: 1, readOnly: true}"
        "azureDisk: {diskName: d, diskURI: /subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/d, kind: Managed, cachingMode: None, fsType: ext4, readOnly: true}"
        "azureFile: {secretName: secret, shareName: share, readOnly: true}"
        "cinder: {volumeID: v, fsType: ext4, readOnly: true, secretRef: {name: secret}}"
        "gcePersistentDisk: {pdName: d, fsType: ext4, partition: 1, readOnly: true}"
        "portworxVolume: {volumeID: v, fsType: ext4, readOnly: true}"
        "vsphereVolume: {volumePath: '[store] d.vmdk', fsType: ext4, storagePolicyID: id}"
        `projected: {sources: [{podCertificate: {signerName: example.com/absent, keyType: ED25519, maxExpirationSeconds: 3600, user: 7,
          userAnnotations: {example.com/a: b}, credentialBundlePath: bundle, keyPath: key, certificateChainPath: chain}}]}`}}
  main: {volumeMounts: [{name: far, mountPath: /far}]}
  until: {waiting: any}
  unsteady: true
  silent: true
- name: waits for a device
  spec: {{pick
    "{resourceClaims: [{name: gpu, resourceClaimName: absent}]}"
    "{resourceClaims: [{name: gpu, resourceClaimTemplateName: absent}]}"}}
  main: {resources: {claims: [{name: gpu, request: one}]}}
  until: {waiting: any}
  unsteady: true
  silent: true
- name: waits for a disk
  excludes: [user namespace]
  spec: {volumes: [{name: disk, persistentVolumeClaim: {claimName: absent}}]}
  main: {volumeDevices: [{name: disk, devicePath: /dev/disk0}]}
  until: {waiting: any}
  unsteady: true
  silent: true

traits:
# More containers.
- {name: init, adds: init}
- {name: sidecar, adds: sidecar}
- {name: other, adds: other}

# The pod and its node.
- name: placement
  spec:
    os: {name: linux}
    nodeSelector: {kubernetes.io/os: linux}
    tolerations: [{key: example.com/spot, operator: Equal, value: "yes", effect: NoExecute}]
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms:
          - matchExpressions: [{key: kubernetes.io/arch, operator: NotIn, values: [s390x]}]
            matchFields: [{key: metadata.name, operator: NotIn, values: [elsewhere]}]
- name: priority
  spec: {{pick "{priorityClassName: system-node-critical, priority: 2000001000}" "{priorityClassName: system-cluster-critical, priority: 2000000000}"}}
- name: runtime class
  spec: {runtimeClassName: other, overhead: {cpu: 10m, memory: 4Mi}}
- name: account
  spec: {serviceAccountName: default, imagePullSecrets: [{name: secret}], enableServiceLinks: {{pick true false}}}
- name: grace
  spec: {terminationGracePeriodSeconds: {{pick 0 1 3}}}

# Names and networks.
- name: host network
  excludes: [sysctls, user namespace, host name, host port]
  spec: {hostNetwork: true, dnsPolicy: {{pick "ClusterFirstWithHostNet" "ClusterFirst"}}}
- name: host name
  spec: {{pick "{hostname: host, subdomain: sub, setHostnameAsFQDN: true}" "{hostname: host}" "{hostnameOverride: other.example.com}"}}
- name: DNS
  excludes: [host network]
  spec:
    dnsPolicy: {{pick "None" "Default" "ClusterFirst"}}
    dnsConfig: {nameservers: [192.0.2.1], searches: [example.com], options: [{name: ndots, value: "2"}]}
- name: host aliases
  spec: {hostAliases: [{ip: 192.0.2.7, hostnames: [a.example.com, b]}]}
- name: host port
  for: main
  container: {ports: [{name: udp, containerPort: 53, hostPort: {{.Port}}, hostIP: 0.0.0.0, protocol: UDP}]}

# Namespaces and privileges.
- name: host IPC
  excludes: [user namespace, sysctls]
  spec: {hostIPC: true}
- name: processes
  excludes: [user namespace]
  spec: {{pick "{hostPID: true}" "{shareProcessNamespace: true}"}}
- name: user namespace
  excludes: [privileged, image volume, propagation]
  spec: {hostUsers: false}
  container: {securityContext: {procMount: {{pick "Default" "Unmasked"}}}}
- name: sysctls
  spec: {securityContext: {sysctls: [{name: {{pick "net.ipv4.tcp_syncookies" "kernel/shm_rmid_forced"}}, value: "1"}]}}
- name: users
  spec: {securityContext: {runAsUser: 1000, runAsGroup: 2000, runAsNonRoot: true}}
- name: own user
  container: {securityContext: {runAsUser: 1001, runAsGroup: 2001}}
- name: groups
  spec: {securityContext: {supplementalGroups: [5, 6], supplementalGroupsPolicy: {{pick "Merge" "Strict"}}}}
- name: fsGroup
  spec: {securityContext: {fsGroup: 3000, fsGroupChangePolicy: {{pick "Always" "OnRootMismatch"}}}}
- name: privileged
  excludes: [confined]
  container: {securityContext: {privileged: true}}
- name: confined
  container: {securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {add: [NET_ADMIN], drop: [MKNOD]}}}
- name: seccomp
  spec: {securityContext: {seccompProfile: {{pick "{type: RuntimeDefault}" "{type: Localhost, localhostProfile: allow.json}"}}}}
  container: {securityContext: {seccompProfile: {type: {{pick "RuntimeDefault" "Unconfined"}}}}}
- name: SELinux
  spec: {securityContext: {seLinuxChangePolicy: Recursive, seLinuxOptions: {user: system_u, role: system_r, type: container_t, level: "s0:c1,c2"}}}
  container: {securityContext: {seLinuxOptions: {level: "s0:c3,c4"}}}
- name: AppArmor
  spec: {securityContext: {appArmorProfile: {type: Unconfined}}}
  container: {securityContext: {appArmorProfile: {type: Unconfined}}}

# Resources.
- name: resources
  weight: 4
  for: regular
  container:
    resources: {{pick
      "{requests: {cpu: 10m}}"
      "{requests: {cpu: 5m, memory: 8Mi}, limits: {cpu: 500m, memory: 64Mi}}"
      "{limits: {cpu: 30m, memory: 48Mi}}"
      "{limits: {memory: 50M, ephemeral-storage: 100Mi}, requests: {memory: 1M}}"}}
    resizePolicy: [{resourceName: cpu, restartPolicy: NotRequired}]
- name: pod resources
  spec: {resources: {requests: {cpu: 120m, memory: 150Mi}, limits: {{pick "{cpu: '1', memory: 256Mi}" "{memory: 256Mi}"}}}}

# The process.
- name: pull policy
  container: {imagePullPolicy: Never}
- name: terminal
  container: {stdin: true, stdinOnce: {{pick true false}}, tty: {{pick true false}}, workingDir: /etc}
- name: termination message
  container: {terminationMessagePath: /tmp/last-words, terminationMessagePolicy: FallbackToLogsOnError}
- name: restart rules
  for: main
  container:
    restartPolicy: Never
    restartPolicyRules: [{action: Restart, exitCodes: {operator: {{pick "In" "NotIn"}}, values: [42]}}]
- name: variables
  weight: 2
  container:
    envFrom:
    - {prefix: C_, configMapRef: {name: settings, optional: true}}
    - {secretRef: {name: {{pick "secret" "absent"}}, optional: true}}
    env:
    - {name: PLAIN, value: "a $$(ESCAPED) $(C_colour) $(UNKNOWN)"}
    - {name: COLOUR, valueFrom: {configMapKeyRef: {name: settings, key: {{pick "colour" "absent"}}, optional: true}}}
    - {name: PASSWORD, valueFrom: {secretKeyRef: {name: secret, key: password, optional: true}}}
    - {name: FIELD, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: {{pick "metadata.name" "metadata.uid" "spec.nodeName" "status.podIPs" "status.hostIP" "spec.serviceAccountName"}}}}}
    - {name: SIZE, valueFrom: {resourceFieldRef: {containerName: main, divisor: "1", resource: {{pick "limits.cpu" "limits.memory" "requests.memory"}}}}}
- name: variable from a file
  for: main
  adds: writer
  spec: {volumes: [{name: env, emptyDir: {}}]}
  container: {env: [{name: WRITTEN, valueFrom: {fileKeyRef: {volumeName: env, path: file, key: KEY, optional: true}}}]}
- name: probes
  weight: 2
  for: main
  container:
    startupProbe: {periodSeconds: 1, failureThreshold: 600, timeoutSeconds: 30, terminationGracePeriodSeconds: 1, exec: {command: ["true"]}}
    readinessProbe:
      periodSeconds: 1
      successThreshold: 1
      timeoutSeconds: 30
      {{pick
        (printf "httpGet: {path: /image, port: %d, scheme: HTTP, protocol: HTTP1, httpHeaders: [{name: A, value: b}]}" .Port)
        (printf "tcpSocket: {port: %d}" .Port)}}
    livenessProbe:
      initialDelaySeconds: 86400
      {{pick "grpc: {port: 1, service: s, mode: Plaintext}" "tcpSocket: {host: localhost, port: 1}" "httpGet: {host: localhost, port: 1}"}}
- name: handlers
  for: lasting
  spec: {os: {name: linux}}
  container:
    lifecycle:
      postStart: {{pick "{exec: {command: ['true']}}" "{sleep: {seconds: 0}}"}}
      preStop: {{pick "{exec: {command: ['true']}}" "{httpGet: {port: 1}}"}}
      stopSignal: SIGTERM
- name: sleeping handler
  excludes: [grace, handlers, probes]
  for: lasting
  container: {lifecycle: {preStop: {sleep: {seconds: 1}}}}

# Volumes.
- name: emptyDir
  weight: 2
  spec: {volumes: [{name: scratch, emptyDir: {{pick "{}" "{medium: Memory, sizeLimit: 8Mi}" "{sizeLimit: 1Gi, mode: 0777}"}}}]}
  container: {volumeMounts: [{name: scratch, mountPath: /scratch}]}
- name: subPath
  for: regular
  spec: {volumes: [{name: parts, emptyDir: {}}]}
  container:
    env: [{name: PART, value: named}]
    volumeMounts: [{name: parts, mountPath: /part, {{pick "subPath: a/b" "subPathExpr: $(PART)/c"}}}]
- name: hostPath
  spec: {volumes: [{name: host, hostPath: {path: {{.HostDir}}, type: {{pick "Directory" "DirectoryOrCreate"}}}}]}
  container: {volumeMounts: [{name: host, mountPath: /host, readOnly: true, recursiveReadOnly: {{pick "Disabled" "IfPossible" "Enabled"}}, bindMountOptions: [nosuid]}]}
- name: propagation
  spec: {volumes: [{name: shared, emptyDir: {}}]}
  container: {volumeMounts: [{name: shared, mountPath: /shared, mountPropagation: {{pick "None" "HostToContainer"}}}]}
- name: configMap
  weight: 2
  spec:
    volumes:
    - name: settings
      configMap: {name: settings, optional: true, defaultUser: 7, defaultMode: {{pick "0644" "0400"}}, items: {{pick "[]" "[{key: colour, path: deep/colour, mode: 0444, user: 8}]"}}}
  container: {volumeMounts: [{name: settings, mountPath: /settings}]}
- name: one key
  for: regular
  spec: {volumes: [{name: key, configMap: {name: settings}}]}
  container: {volumeMounts: [{name: key, mountPath: /etc/colour, subPath: colour}]}
- name: secret
  spec:
    volumes:
    - name: secret
      secret: {secretName: {{pick "secret" "absent"}}, optional: true, defaultUser: 7, defaultMode: 0440, items: [{key: password, path: word}]}
  container: {volumeMounts: [{name: secret, mountPath: /secret}]}
- name: downwardAPI
  spec:
    volumes:
    - name: about
      downwardAPI:
        defaultMode: 0640
        defaultUser: 7
        items:
        - {path: labels, mode: 0600, user: 8, fieldRef: {fieldPath: metadata.labels}}
        - {path: size/cpu, resourceFieldRef: {containerName: main, resource: requests.cpu, divisor: 1m}}
  container: {volumeMounts: [{name: about, mountPath: /about}]}
- name: projected
  spec:
    volumes:
    - name: all
      projected:
        defaultMode: 0444
        defaultUser: 7
        sources:
        - configMap: {name: settings, optional: true, items: [{key: colour, path: colour}]}
        - secret: {name: secret, optional: true, items: [{key: password, path: password}]}
        - downwardAPI: {items: [{path: name, fieldRef: {fieldPath: metadata.name}}]}
        - serviceAccountToken: {path: token, audience: vault, expirationSeconds: 600, user: 8}
        - clusterTrustBundle: {path: roots, optional: true, user: 8, {{pick "name: absent" "signerName: example.com/absent, labelSelector: {matchLabels: {a: b}}"}}}
  container: {volumeMounts: [{name: all, mountPath: /all}]}
- name: image volume
  spec: {volumes: [{name: image, image: {reference: {{.OtherImage}}, pullPolicy: {{pick "Never" "IfNotPresent"}}}}]}
  container: {volumeMounts: [{name: image, mountPath: /image}]}
- name: claim
  spec: {volumes: [{name: claim, persistentVolumeClaim: {claimName: data, readOnly: {{pick true false}}}}]}
  container: {volumeMounts: [{name: claim, mountPath: /claim}]}
- name: inline CSI
  spec:
    volumes:
    - name: inline
      csi: {driver: {{.Driver}}, fsType: ext4, readOnly: {{pick true false}}, volumeAttributes: {a: b}, nodePublishSecretRef: {name: secret}}
  container: {volumeMounts: [{name: inline, mountPath: /inline}]}
