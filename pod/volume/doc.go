// Package volume sets up pods' volumes, keeps them current and removes them. It
// needs Linux and root, unless it is told to mount nothing.
//
// A [Manager] is a hook for package pod/lifecycle. Put it after pod/env's, whose
// variables subPathExpr refers to, and keep [Manager.Run] running.
//
//	volumes, err := volume.New(volume.Options{
//		Objects: cache, Tokens: tokens, Images: images, Client: clientset.CoreV1(), Node: beat.Node,
//	})
//	go volumes.Run(ctx)
//
// # Kinds
//
//	emptyDir                   on disk, in memory or in huge pages
//	hostPath                   with its type checks
//	configMap                  on disk
//	secret, downwardAPI,
//	projected                  on tmpfs; trust bundles and certificates by [Options.Certificates]
//	image                      mounted by the runtime
//	nfs                        by the host's mount.nfs
//	csi, and the clouds' disks by [Options.CSI]
//	persistentVolumeClaim,
//	ephemeral                  if bound to a CSI, nfs, local or hostPath volume
//
// A CSI or local volume may be a raw block device. A local device that is to be a file
// system is formatted if it is blank. The mount of a CSI, nfs or local volume is checked
// before each container starts, and made again if it has gone.
//
// A pod that mounts another kind is refused, unless a [Plugin] provides it. Package
// pod/volume/scsi has those for iscsi and fc. What a claim is bound to is known
// only later: if it is an RBD volume, say, the pod waits, with a FailedMount event
// that says so. Where a kubelet has set up such a volume already, [Manager.AdmitPod]
// sees it in the pod's directory. As in the kubelet, a volume that no container
// mounts is ignored. The size limit of an emptyDir on disk is left to eviction.
//
// # Updates
//
// The files of configMap, secret, downwardAPI and projected volumes change as
// soon as their source does, and then at most once a second for each pod.
// They are links into the directory ..data, itself a
// link that is replaced in one step, so a reader never sees half an update. A source
// that fails keeps its last files, and holds up no other.
//
// A subPath of such a volume is a copy, made when the container is created, that no
// update touches. If its key has gone by the next start, the container gets the last
// copy. If the key never existed, nothing is mounted, and an event says so.
//
// # Directories
//
// Volumes are where the kubelet keeps them, in the same form:
//
//	<root>/pods/<uid>/volumes/<plugin>/<volume>
//	<root>/pods/<uid>/volume-subpaths/<volume>/<container>/<index>
//
// Those directories are the only record. A Manager adopts what a kubelet or an
// earlier agent left there, and a kubelet can do the same. An adopted volume
// whose source is gone keeps its files, but after a reboot the pod waits for the
// source. For mount propagation to reach volumes in the root directory, that must
// be on a shared mount, which package node/daemon sees to with ShareMounts.
//
// # Safety
//
// A subPath is opened one element at a time without following links, and what
// was opened is what gets mounted, so a container can't lead it out of its volume.
// Cleanup removes the pod's whole directory but never deletes through a mount:
// it fails for as long as one remains that neither it nor a plugin made.
package volume
