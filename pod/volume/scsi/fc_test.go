package scsi

import (
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/pod/volume"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func fcVolume(source v1.FCVolumeSource) volume.Spec { return inline("a", v1.VolumeSource{FC: &source}) }

// addFCDisk puts a disk behind the one remote port of an adapter.
func (r *rig) addFCDisk(name, adapter, wwn, lun string) {
	r.put("sys/class/fc_transport/target"+adapter+":0:0/port_name", "0x"+wwn+"\n")
	r.put("sys/bus/scsi/devices/"+adapter+":0:0:"+lun+"/block/"+name, "")
	r.addDisk(name, "naa."+lun)
}

func TestFCByWWNs(t *testing.T) {
	onRig(t, func(r *rig) {
		r.start()
		r.put("sys/module/dm_multipath", "")
		r.put("sys/class/scsi_host/host5/scan", "")
		r.put("sys/class/scsi_host/host9/scan", "")
		r.put("sys/class/iscsi_host/host9", "")
		r.addFCDisk("sda", "5", "500a0981891b8dc5", "11")
		r.addFCDisk("sdb", "8", "500a0981891b8dff", "1")
		spec := fcVolume(v1.FCVolumeSource{TargetWWNs: []string{"500A0981891B8DC5", "500a0981991b8dc5"}, Lun: new(int32(1))})
		_, err := r.tryConnect(spec)
		wantError(r, err, "no fc disk found for 500A0981891B8DC5-500a0981991b8dc5-lun-1")
		check.Equal(r, "the adapter's scan", r.host.read("sys/class/scsi_host/host5/scan"), "- - -")
		check.Equal(r, "an iSCSI session's scan", r.host.read("sys/class/scsi_host/host9/scan"), "")

		r.addFCDisk("sdc", "5", "500a0981891b8dc5", "1")
		r.addFCDisk("sdd", "6", "500a0981991b8dc5", "1")
		r.addFCDisk("sde", "7", "500a0981a91b8dc5", "1")
		time.AfterFunc(time.Second, func() { r.addMap("dm-3", "sdc", "sdd", "sde") })
		r.mustConnect(spec, "dm-3")
		r.wantInUse("kubernetes.io/fc/[500A0981891B8DC5 500a0981991b8dc5]:1")

		r.answer = func(string) (string, error) { return "map in use", exitWith(1) }
		r.tearDown(spec)
		check.Equal(r, "deleted", len(r.deleted()), 0)
		r.wantInUse("kubernetes.io/fc/[500A0981891B8DC5 500a0981991b8dc5]:1")

		r.takeCommands("")
		r.edit(func() { r.answer = nil })
		check.Must(r, r.AwaitReleased(r.Context()))
		check.Equal(r, "commands", r.takeCommands(""), []string{"multipath -f /dev/dm-3"})
		check.Equal(r, "deleted", r.deleted(), []string{"sdc", "sdd", "sde"})
		r.wantInUse()
	})
}

func TestFCByWWIDs(t *testing.T) {
	for _, wwids := range [][]string{{"1ATA disk-7"}, {"absent", "36001"}} {
		onRig(t, func(r *rig) {
			r.start()
			r.addDisk("sda", "naa.other")
			r.addDisk("sdb", "naa.6001")
			r.addDisk("sdc", "naa.6001")
			r.put("sys/block/sdb/device/state", "transport-offline\n")
			r.link("dev/disk/by-id/scsi-1ATA_disk-7", "dev/sdb")
			r.link("dev/disk/by-id/scsi-36001", "dev/sdb")
			spec := fcVolume(v1.FCVolumeSource{WWIDs: wwids})
			r.mustConnect(spec, "sdc")
			r.tearDown(spec)
			check.Equal(r, "deleted", r.deleted(), []string{"sdb", "sdc"})
		})
	}
}
