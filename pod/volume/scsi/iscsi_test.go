package scsi

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed/check"
)

const (
	lun0Name = "kubernetes.io/iscsi/192.0.2.1:" + testIQN + ":0"
	lun0Dir  = "plugins/kubernetes.io/iscsi/iface-default/192.0.2.1:3260-" + testIQN + "-lun-0"
)

func logout(portal string) string {
	return "iscsiadm -m node -p " + portal + " -T " + testIQN + " -I default --logout"
}

func (r *rig) putSecret(password string) {
	_, err := r.client.CoreV1().Secrets("shop").Create(r.Context(), &v1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: "chap"},
		Data:       map[string][]byte{"node.session.auth.password": []byte(password), "node.startup": []byte("automatic")},
	}, metav1.CreateOptions{})
	check.Must(r, err)
}

func withCHAP(s *v1.ISCSIVolumeSource) {
	s.SessionCHAPAuth, s.SecretRef = true, &v1.LocalObjectReference{Name: "chap"}
}

func TestLUNsShareASession(t *testing.T) {
	onRig(t, func(r *rig) {
		r.start()
		a, b := iscsiVolume("a", nil), iscsiVolume("b", func(s *v1.ISCSIVolumeSource) { s.Lun = 1 })
		r.mustConnect(a, "sd1-0")
		r.mustConnect(b, "sd1-1")
		check.Equal(r, "the scan", r.host.read("sys/class/scsi_host/host1/scan"), "0 0 1")
		check.Equal(r, "logins", len(r.takeCommands("--login")), 1)

		r.tearDown(a)
		check.Equal(r, "deleted", r.deleted(), []string{"sd1-0"})
		check.Equal(r, "commands", len(r.takeCommands("")), 0)
		r.tearDown(b)
		check.Equal(r, "logouts", r.takeCommands("--logout"), []string{logout("192.0.2.1:3260")})
		r.wantInUse()
	})
}

func TestSessionStaysForALUNThatOthersUse(t *testing.T) {
	onRig(t, func(r *rig) {
		r.start()
		r.addSession("192.0.2.1:3260", "default")
		r.use("sd1-1")
		spec := iscsiVolume("a", nil)
		r.mustConnect(spec, "sd1-0")
		r.tearDown(spec)
		check.Equal(r, "commands", len(r.takeCommands("")), 0)
		r.wantInUse()
	})
}

func TestDiskInUseIsNotReleased(t *testing.T) {
	onRig(t, func(r *rig) {
		r.start()
		spec := iscsiVolume("a", nil)
		r.mustConnect(spec, "sd1-0")
		stop := r.use("sd1-0")
		r.tearDown(spec)
		time.Sleep(time.Hour)
		r.wantInUse(lun0Name)
		check.Equal(r, "deleted", len(r.deleted()), 0)
		r.edit(func() {
			check.Equal(r, "events", len(r.events), 1)
			check.Contains(r, "the event", r.events[0], "sd1-0 is still in use")
		})

		stop()
		check.Must(r, r.AwaitReleased(r.Context()))
		r.wantInUse()
		check.Equal(r, "deleted", r.deleted(), []string{"sd1-0"})
	})
}

func TestOnePortalIsEnough(t *testing.T) {
	onRig(t, func(r *rig) {
		r.answer = func(command string) (string, error) {
			if strings.Contains(command, "192.0.2.1") && strings.Contains(command, "--discover") {
				return "no route", exitWith(4)
			}
			return "", nil
		}
		_, err := r.tryConnect(iscsiVolume("a", nil))
		wantError(r, err, "failed to get any path for iscsi disk: iscsi: failed to sendtargets to portal 192.0.2.1:3260")
		r.mustConnect(iscsiVolume("b", func(s *v1.ISCSIVolumeSource) { s.Portals = []string{"192.0.2.2"} }), "sd1-0")
		check.Contains(r, "events", fmt.Sprint(r.events), "MissingVolumePath")
	})
}

func TestDeadPortalDoesNotQueuePodsUp(t *testing.T) {
	onRig(t, func(r *rig) {
		r.takes = func(command string) time.Duration {
			if strings.Contains(command, "192.0.2.9") && strings.Contains(command, "--discover") {
				return time.Hour
			}
			return 0
		}
		r.addSession("192.0.2.1:3260", "default")
		start := time.Now()
		var pods sync.WaitGroup
		for i := range 10 {
			pods.Go(func() {
				_, err := r.tryConnect(iscsiVolume(fmt.Sprint(i), func(s *v1.ISCSIVolumeSource) {
					s.Portals, s.Lun = []string{"192.0.2.9"}, int32(i)
				}))
				check.Equal(r, fmt.Sprint("LUN ", i, " is found"), err == nil, i < 2)
			})
		}
		pods.Wait()
		if waited := time.Since(start); waited > 3*commandTimeout {
			r.Errorf("the last pod waited for %v", waited)
		}
	})
}

func TestHungLoginHoldsUpNoOtherTarget(t *testing.T) {
	onRig(t, func(r *rig) {
		r.takes = func(command string) time.Duration {
			if strings.Contains(command, ":hung") && strings.Contains(command, "--login") {
				return time.Hour
			}
			return 0
		}
		var hung sync.WaitGroup
		defer hung.Wait()
		hung.Go(func() {
			_, err := r.tryConnect(iscsiVolume("a", func(s *v1.ISCSIVolumeSource) { s.IQN += ":hung" }))
			wantError(r, err, "failed to attach disk")
		})
		synctest.Wait()
		start := time.Now()
		r.mustConnect(iscsiVolume("b", nil), "sd1-0")
		check.Equal(r, "the wait", time.Since(start), 0)
	})
}

func TestDeletionLetsOnlyABriefCommandFinish(t *testing.T) {
	for duration, finished := range map[time.Duration]int{2 * time.Second: 1, time.Minute: 0} {
		onRig(t, func(r *rig) {
			r.takes = func(string) time.Duration { return duration }
			ctx, cancel := context.WithTimeout(r.Context(), time.Second)
			defer cancel()
			_ = r.host.update(ctx, ifaceRecord("a"), setting{"first", "1"}, setting{"second", "2"})
			check.Equal(r, "finished commands", len(r.takeCommands("")), finished)
		})
	}
}

func TestPortalByName(t *testing.T) {
	onRig(t, func(r *rig) {
		r.start()
		spec := iscsiVolume("a", func(s *v1.ISCSIVolumeSource) { s.TargetPortal, s.Portals = portalName, []string{"unknown.example"} })
		r.mustConnect(spec, "sd1-0")
		check.Contains(r, "events", fmt.Sprint(r.events), "unknown.example")
		r.tearDown(spec)
		check.Equal(r, "deleted", r.deleted(), []string{"sd1-0"})
		check.Equal(r, "logouts", r.takeCommands("--logout"), []string{logout("192.0.2.1:3260")})
		r.wantInUse()
	})
}

func TestLateMultipathMapIsWaitedFor(t *testing.T) {
	onRig(t, func(r *rig) {
		r.put("sys/module/dm_multipath", "")
		time.AfterFunc(deviceWait/2, func() { r.addMap("dm-0", "sd1-0", "sd2-0") })
		r.mustConnect(iscsiVolume("a", func(s *v1.ISCSIVolumeSource) { s.Portals = []string{"192.0.2.2"} }), "dm-0")
	})
}

func TestCHAPSecrets(t *testing.T) {
	for _, password := range []string{"--sesame", "\ufeff--sesame\r\n"} {
		onRig(t, func(r *rig) {
			r.putSecret(password)
			r.mustConnect(iscsiVolume("a", withCHAP), "sd1-0")
			var settings []string
			for _, command := range r.takeCommands("-o update") {
				_, setting, _ := strings.Cut(command, " -n ")
				settings = append(settings, setting)
			}
			check.Equal(r, "settings", settings, []string{
				"node.startup -v manual", "node.session.auth.authmethod -v CHAP", "node.session.auth.password -v --sesame", "node.session.scan -v manual",
			})
		})
	}
	for password, want := range map[string]string{
		"sesame":                           "-v [redacted]",
		"sesame\nnode.startup = automatic": "node.session.auth.password has a control character",
		strings.Repeat("sesame", 50):       "longer than 255 bytes",
	} {
		onRig(t, func(r *rig) {
			r.putSecret(password)
			r.answer = func(command string) (string, error) {
				if strings.Contains(command, "sesame") {
					return "can't do " + command, exitWith(7)
				}
				return "", nil
			}
			_, err := r.tryConnect(iscsiVolume("a", withCHAP))
			if wantError(r, err, want); strings.Contains(fmt.Sprint(err), "sesame") {
				r.Errorf("the password is in %q", err)
			}
		})
	}
}

func TestInterfaceIsNotSharedBetweenInitiators(t *testing.T) {
	onRig(t, func(r *rig) {
		as := func(pod, initiator string, lun int32) (device, error) {
			return r.tryConnect(iscsiVolume(pod, func(s *v1.ISCSIVolumeSource) { s.InitiatorName, s.Lun = &initiator, lun }))
		}
		_, err := as("a", "iqn.2026-01.example:a", 0)
		check.Must(r, err)
		_, err = as("b", "iqn.2026-01.example:b", 0)
		wantError(r, err, "the LUN is in use with another initiatorName")
		_, err = as("b", "iqn.2026-01.example:b", 1)
		wantError(r, err, "interface 192.0.2.1:3260:data is in use with another initiatorName")
	})
}

func TestAdoptedDiskIsNotGivenToAnotherInitiator(t *testing.T) {
	onRig(t, func(r *rig) {
		r.addSession("192.0.2.1:3260", "192.0.2.1:3260:data")
		r.put(sessionClass+"/session1/initiatorname", "iqn.2026-01.example:a\n")
		claim := func(pod string) error {
			spec := iscsiVolume(pod, func(s *v1.ISCSIVolumeSource) { s.InitiatorName = new("iqn.2026-01.example:" + pod) })
			_, _, err := r.pluginFor(spec).claimFor(r.argsFor(spec))
			return err
		}
		wantError(r, claim("b"), "in use with another initiatorName")
		check.Must(r, claim("a"))
	})
}

func TestRecordOutlivesACrashDuringRelease(t *testing.T) {
	onRig(t, func(r *rig) {
		dir := filepath.Join(r.opts.RootDir, lun0Dir)
		check.Must(r, os.MkdirAll(dir, 0o750))
		check.Must(r, os.CopyFS(spareFor(dir), os.DirFS("testdata")))
		r.addSession("127.0.0.2:3260", "default")
		r.start()
		check.Equal(r, "logouts", r.takeCommands("--logout"), []string{logout("127.0.0.2:3260")})
		left, _ := os.ReadDir(filepath.Dir(dir))
		check.Equal(r, "what is left", len(left), 0)
	})
}

func TestLeftoversAreReleased(t *testing.T) {
	kubelets, err := os.ReadFile("testdata/iscsi.json")
	check.Must(t, err)
	for record, want := range map[string][]string{
		string(kubelets):      {logout("192.0.2.1:3260"), logout("127.0.0.2:3260")},
		string(kubelets[:20]): {logout("192.0.2.1:3260")},
	} {
		onRig(t, func(r *rig) {
			dir := filepath.Join(r.opts.RootDir, lun0Dir)
			check.Must(r, os.MkdirAll(dir, 0o750))
			check.Must(r, os.WriteFile(filepath.Join(dir, recordName), []byte(record), 0o600))
			r.addSession("192.0.2.1:3260", "default")
			r.addSession("127.0.0.2:3260", "default")
			listed := []v1.UniqueVolumeName{"kubernetes.io/csi/driver^disk", "kubernetes.io/fc/[gone]", lun0Name}
			r.node.Status.VolumesInUse = listed
			r.Wake()
			r.wantInUse(listed...)

			stop := r.use("sd1-0")
			r.start()
			r.wantInUse(listed[0], lun0Name)
			stop()
			check.Must(r, r.AwaitReleased(r.Context()))
			r.wantInUse(listed[0])
			check.Equal(r, "logouts", r.takeCommands("--logout"), want)
			if _, err := os.Stat(filepath.Dir(dir)); !os.IsNotExist(err) {
				r.Errorf("the interface's directory gives %v", err)
			}
		})
	}
}
