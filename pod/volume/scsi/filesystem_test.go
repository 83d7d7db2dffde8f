package scsi

import (
	"os"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestOnlyABlankUnusedDiskIsFormatted(t *testing.T) {
	zeros := strings.Repeat("\x00", 3<<20)
	for want, edit := range map[string]func(*rig, *request){
		"":                              func(*rig, *request) {},
		"is not blank":                  func(r *rig, _ *request) { r.put("dev/sd1-0", "data"+zeros) },
		"zero its first and last MiB":   func(r *rig, _ *request) { r.put("dev/sd1-0", zeros+"data") },
		"has no size":                   func(r *rig, _ *request) { r.put("dev/sd1-0", "") },
		"no such file":                  func(r *rig, _ *request) { check.Must(r, os.Remove(r.host.node("sd1-0"))) },
		"read-only":                     func(_ *rig, request *request) { request.readOnly = true },
		"not a file system for a disk":  func(_ *rig, request *request) { request.fsType = "proc" },
		`"mqueue" is not a file system`: func(_ *rig, request *request) { request.fsType = "mqueue" },
		"has no known file system":      func(r *rig, _ *request) { r.put("written by another node", "") },
		"is using the disk already, as": func(r *rig, _ *request) { r.addSession("192.0.2.2:3260", "other"); r.use("sd2-0") },
	} {
		onRig(t, func(r *rig) {
			r.put("proc/filesystems", "nodev\tproc\n\text4\n")
			r.addSession("192.0.2.1:3260", "default")
			r.put("dev/sd1-0", zeros)
			r.answer = func(command string) (string, error) {
				switch {
				case strings.HasPrefix(command, "blkid"):
					return "", exitWith(2) // It has found nothing.
				case command == "modprobe fs-mqueue":
					r.put("proc/filesystems", "nodev\tmqueue\n")
				case command == "blockdev --flushbufs /dev/sd1-0" && r.host.exists("written by another node"):
					r.put("dev/sd1-0", "data"+zeros)
				}
				return "", nil
			}
			request, err := newRequest(r.transports[0], iscsiVolume("a", func(s *v1.ISCSIVolumeSource) { s.FSType = "xfs" }))
			check.Must(r, err)
			edit(r, request)
			err = r.host.formatAndMount(r.Context(), "sd1-0", r.TempDir(), request)
			if want == "" {
				check.Must(r, err)
				check.Equal(r, "commands", r.takeCommands("mkfs"), []string{"mkfs.xfs -f /dev/sd1-0"})
				return
			}
			wantError(r, err, want)
			check.Equal(r, "formats and mounts", len(r.takeCommands("mkfs"))+len(r.mounts.GetLog()), 0)
		})
	}
}
