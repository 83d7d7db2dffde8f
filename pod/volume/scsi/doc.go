// Package scsi provides Kubernetes' in-tree iscsi and fc volumes, as plugins of package
// pod/volume. It needs Linux and root, and on the host open-iscsi for iSCSI, udev for wwids,
// and multipathd for a disk to be used over several paths.
//
//	disks, err := scsi.New(scsi.Options{Node: beat, Secrets: clientset.CoreV1()})
//	beat.Amend(disks.AmendNode)
//	volumes, err := volume.New(volume.Options{Plugins: disks.Plugins(), Client: clientset.CoreV1()})
//	go disks.Run(ctx)
//
// # A disk's way
//
//	attach      list it in the Node's volumesInUse, and wait for the controller
//	connect     log in to each portal and scan for the LUN, or scan the host's adapters
//	mount       once for the node, after formatting it if it is blank
//	bind        once for each pod, after applying fsGroup; a raw device is held open instead
//	unbind      before the pod's deletion ends
//	release     after the last pod, which does not wait for it: unmount, flush and delete the
//	            devices, log out of idle sessions, and take it out of volumesInUse
//
// One path is enough to start a pod. If there are several and the kernel has dm-multipath,
// multipathd has ten seconds to make a map of them. As under the kubelet, nothing expands these
// volumes.
//
// # Safety
//
// A disk is blank if blkid finds nothing on it, and its first and last MiB can be read and are
// zero. No other is formatted. A disk that the node already uses in another way, such as by
// another portal, is not mounted. A device is not deleted while it is mounted, is part of
// another device or is open exclusively, and a session with such a device stays. The kernel
// does not tell of a program that merely has it open.
//
// Each field is checked before it becomes part of a path or a command. CHAP secrets are read
// for each login, and are in no error and in no file of this package. As under the kubelet,
// they are on iscsiadm's command line and in its database, and a pod needs none for a session
// or a mount that the node has already.
//
// # Files
//
// They are the kubelet's, so a node can change agents under a pod that is writing. With the
// kernel's mounts they are the only record.
//
//	plugins/kubernetes.io/iscsi/iface-<interface>/<portal>-<iqn>-lun-<lun>   a disk's mount
//	plugins/kubernetes.io/fc/<wwns>-lun-<lun>, or <wwids>                    likewise
//	plugins/kubernetes.io/<kind>/volumeDevices/<the same>/<uid>              a raw device, held for a pod
//	pods/<uid>/volumes/kubernetes.io~<kind>/<name>                           a pod's mount
//	pods/<uid>/volumeDevices/kubernetes.io~<kind>/<name>                     a link to its device
//
// An iSCSI disk's directory holds iscsi.json, beneath the mount, from before the first login.
// If that is damaged, the directory's name stands in for it, with only the first portal.
package scsi
