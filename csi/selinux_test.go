package csi

import (
	"testing"

	v1 "k8s.io/api/core/v1"
)

type fakeSELinux struct{}

func (fakeSELinux) fileLabel(options *v1.SELinuxOptions) (string, error) {
	return "file_t:" + options.Level, nil
}

func (fakeSELinux) canRelabel(string) bool { return true }

func newPodAt(name, level string) *v1.Pod {
	pod := newPod(name)
	pod.Spec.SecurityContext.SELinuxOptions = &v1.SELinuxOptions{Level: level}
	return pod
}

func TestMountContexts(t *testing.T) {
	type row struct {
		mode                     v1.PersistentVolumeAccessMode
		level                    string
		oldDriver, all, optedOut bool
		want                     []string
	}
	withContext := []string{`context="file_t:s0:c1,c2"`}
	forEach(t, map[string]row{
		"one pod":              {mode: v1.ReadWriteOncePod, level: "s0:c1,c2", want: withContext},
		"no level":             {mode: v1.ReadWriteOncePod},
		"without seLinuxMount": {mode: v1.ReadWriteOncePod, level: "s0:c1,c2", oldDriver: true},
		"shared":               {mode: v1.ReadWriteOnce, level: "s0:c1,c2"},
		"shared, gate on":      {mode: v1.ReadWriteOnce, level: "s0:c1,c2", all: true, want: withContext},
		"opted out":            {mode: v1.ReadWriteOnce, level: "s0:c1,c2", all: true, optedOut: true},
	}, func(b *bed, c row) {
		b.spec.SELinuxMount, b.options.SELinuxMountAll = new(!c.oldDriver), c.all
		b.start()
		pod := newPodAt("a", c.level)
		if c.optedOut {
			pod.Spec.SecurityContext.SELinuxChangePolicy = new(v1.SELinuxChangePolicyRecursive)
		}
		b.equal("relabel", b.mustPublish(pod, b.newPV("disk", c.mode)).SELinuxRelabel, c.want == nil)
		b.equal("staged with", b.driver.lastStage().VolumeCapability.GetMount().MountFlags, c.want)
		b.equal("published with", b.driver.lastPublish().VolumeCapability.GetMount().MountFlags, c.want)
	})
}

func TestPodsWithOtherContextsTakeTurns(t *testing.T) {
	onBed(t, func(b *bed) {
		b.spec.SELinuxMount, b.options.SELinuxMountAll = new(true), true
		b.start()
		pv := b.newPV("disk", v1.ReadWriteOnce)
		b.mustPublish(newPodAt("a", "s1"), pv)
		b.stop()
		b.start() // The context is in the records.
		b.wantError(b.tryPublish(newPodAt("b", "s2"), pv), "different SELinux context")
		b.wantCalls(stage, publish)
		b.mustUnpublish("a")
		b.wantCalls(unpublish, unstage, stage, publish)
		b.equal("staged with", b.driver.lastStage().VolumeCapability.GetMount().MountFlags, []string{`context="file_t:s2"`})
	})
}

func TestContainersMustAgreeOnlyIfTheDriverMountsWithAContext(t *testing.T) {
	forEach(t, map[string]bool{"it does": true, "it does not": false}, func(b *bed, labels bool) {
		b.spec.SELinuxMount = &labels
		b.start()
		pod, pv := newPodAt("a", "s1"), b.newPV("disk", v1.ReadWriteOncePod)
		other := pod.Spec.Containers[0]
		other.SecurityContext = &v1.SecurityContext{SELinuxOptions: &v1.SELinuxOptions{Level: "s2"}}
		pod.Spec.InitContainers = []v1.Container{other}
		if labels {
			b.wantError(b.tryPublish(pod, pv), "different SELinux contexts")
		} else {
			b.mustPublish(pod, pv)
		}
	})
}
