package scsi_test

import (
	"fmt"
	"log"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/pod/volume"
	"github.com/nodekit/nodekit/pod/volume/scsi"
)

// The plugins go into [volume.Options], whose manager asks each whether a volume is its own.
func Example() {
	disks, err := scsi.New(scsi.Options{})
	if err != nil {
		log.Fatal(err)
	}
	disk := volume.Spec{Volume: &v1.Volume{Name: "data", VolumeSource: v1.VolumeSource{
		ISCSI: &v1.ISCSIVolumeSource{TargetPortal: "192.0.2.7", IQN: "iqn.2001-04.com.example:storage"},
	}}}
	for name, plugin := range disks.Plugins() {
		if plugin.Provides(disk) {
			fmt.Println(name)
		}
	}
	// Output: kubernetes.io/iscsi
}
