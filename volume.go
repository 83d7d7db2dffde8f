package nodekit

// PublishedVolume is a volume that a CSI driver has made available to a pod.
type PublishedVolume struct {
	// Name is the volume's name in paths. For a claim, that is its PersistentVolume's.
	Name string
	// Path is a directory of the host or, for a raw block volume, a link to a device.
	Path     string
	ReadOnly bool
	// SELinuxRelabel has the runtime give the files the container's label.
	SELinuxRelabel bool
}
