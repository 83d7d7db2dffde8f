// Package csi is the node's side of the Container Storage Interface. It has drivers
// attach, stage and publish pods' volumes, and undoes that when the pods have ended. It
// needs Linux and root.
//
//	volumes, err := csi.New(nodeName, core, storage, beat, csi.Options{Tokens: tokens, Wake: control.Wake})
//	beat.Amend(volumes.AmendNode)
//	handlers := map[registration.Type]registration.Handler{registration.CSIPlugin: volumes}
//	watcher, err := registration.New(root, handlers, registration.Options{})
//	go volumes.Run(ctx)
//	go watcher.Run(ctx)
//
// Give the [Manager] to package pod/volume as its Options.CSI. Without that package, call
// [Manager.Publish] for each volume before each container starts, and
// [Manager.UnpublishPod] when the pod has stopped.
//
// # A volume's way
//
//	attach      list it in the Node's volumesInUse, and wait for the controller
//	stage       once for the node
//	publish     once for each pod; then expand it if its claim has grown, and apply fsGroup
//	unpublish   before the pod's deletion ends
//	unstage     after the last pod, which does not wait for it
//	release     take it out of volumesInUse, so that it may be detached
//
// Each volume has a goroutine that makes one call at a time, so a driver that hangs holds
// up only the pods of its own volumes. A call has two minutes, and a failed one is repeated
// after half a second, backing off to 30 s.
//
// # What is certain
//
// A call that may have worked counts as done for clean-up, and as not done for use. So does
// all that an earlier agent or a kubelet left: a volume is staged and published again before
// a container starts on it, and stays in volumesInUse until a driver has unstaged it and
// the kernel shows no mount of it.
//
// A driver's word is checked too. If it claims to have published a persistent volume and
// the path is an empty directory of the node's own disk, the pod waits.
//
// # Health
//
// With [Options.VolumeHealth], a driver that has GET_VOLUME_HEALTH is asked about each pod's
// volume, even one that it has failed to stage or publish. New adverse conditions cause a
// VolumeConditionAbnormal event. [Manager.AmendStatus] puts them in the pod's status, and
// [Manager.AbnormalClaims] is for metrics. A check that fails or hangs leaves the last
// answer standing, and delays no step.
//
// A driver that has GET_STORAGE_HEALTH is asked about its backends in the same way, from the
// moment that it registers. It is in the CSINode's status.storageHealth while it reports an
// adverse condition. An API server that refuses that status holds up nothing else.
//
// # Files
//
// They are the kubelet's, so a node can change agents under a pod that is writing.
//
//	plugins/kubernetes.io/csi/<driver>/<hash>/globalmount    a staged volume
//	pods/<uid>/volumes/kubernetes.io~csi/<name>/mount        a published one
//	plugins/kubernetes.io/csi/volumeDevices/                 raw block volumes
//	pods/<uid>/volumeDevices/kubernetes.io~csi/<name>        a link to a pod's device
//
// A vol_data.json names the driver and volume of each, and is written before the call. If
// one is damaged, they are found from the other files, the kernel's mounts or the API server.
// Until then, no volume that may be the one is unstaged, or given to a pod that can't share it.
//
// Secrets and tokens are in no file, and are cut out of drivers' error messages.
package csi
