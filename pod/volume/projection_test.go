package volume

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestFilesFollowTheirSourcesAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, began := newRig(t, Options{}), time.Now()
		pod := podWith(configMapVolume, secretVolume, tokenVolume, v1.VolumeSource{DownwardAPI: &v1.DownwardAPIVolumeSource{
			Items: []v1.DownwardAPIVolumeFile{{Path: "label", FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.labels['a']"}}},
		}})
		mounts := r.start(pod)
		contents := func() (all []string) {
			synctest.Wait()
			for i, name := range []string{"key", "key", "token", "label"} {
				all = append(all, read(mounts[i].HostPath, name))
			}
			return all
		}
		check.Equal(t, "files", contents(), []string{"first", "first", "first", ""})
		if _, configInMemory := r.memory["v0"]; configInMemory || len(r.memory) != 3 {
			t.Errorf("in memory are %v, want all but the ConfigMap", r.memory)
		}

		r.set("second", true)
		check.Equal(t, "files", contents(), []string{"second", "second", "second", ""})
		pod = pod.DeepCopy()
		pod.Labels = map[string]string{"a": "set"}
		check.Must(t, r.UpdatePod(t.Context(), nodekit.PodArgs{Pod: pod}))
		check.Equal(t, "time spent", time.Since(began), 0)
		time.Sleep(refreshInterval)
		check.Equal(t, "the label", contents()[3], "set")
	})
}

func TestFailedUpdateKeepsTheFilesAndIsRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, Options{})
		dir := r.start(podWith(configMapVolume))[0].HostPath
		r.set("", true)
		synctest.Wait()
		check.Equal(t, "file", read(dir, "key"), "first")
		check.Equal(t, "events", r.events, []string{`FailedMount: MountVolume.SetUp failed for volume "v0" : configmap "app" not found`})

		r.set("second", false)
		time.Sleep(2 * refreshBackOff.Initial)
		check.Equal(t, "file", read(dir, "key"), "second")
	})
}

func TestNothingIsWrittenAfterCleanUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, Options{})
		r.start(podWith(tokenVolume))
		r.set("", true)
		synctest.Wait()
		r.set("second", true)
		check.Must(t, r.cleanUp())
		r.set("third", true)
		time.Sleep(time.Hour)
		check.Equal(t, "pods", names(t, r.path("..")), nil)
		check.Equal(t, "events", len(r.events), 1)
		check.Equal(t, "pods whose tokens were dropped", len(r.forgotten), 1)
	})
}

func TestAdoptedVolumeOutlivesItsSource(t *testing.T) {
	earlier, pod := newRig(t, Options{}), podWith(configMapVolume, diskVolume)
	earlier.set("", false)
	wantError(t, earlier.prepare(pod), `configmap "app" not found`)
	earlier.set("first", false)
	mounts := earlier.start(pod)
	check.Must(t, os.Chmod(mounts[1].HostPath, 0o700))

	r := newRig(t, Options{RootDir: earlier.opts.RootDir})
	r.set("", false)
	check.Equal(t, "mounts", r.start(pod), mounts)
	check.Equal(t, "file", read(mounts[0].HostPath, "key"), "first")
	check.Equal(t, "the mode that a container chose", modeOf(t, mounts[1].HostPath), 0o700)
	check.Must(t, r.cleanUp())
}

func TestFilesFromBeforeARebootAreNotTrusted(t *testing.T) {
	earlier, pod := newRig(t, Options{}), podWith(configMapVolume)
	dir := earlier.start(pod)[0].HostPath
	check.Must(t, os.Truncate(filepath.Join(dir, "key"), 0)) // as a power cut may leave it
	longAgo := time.Unix(1, 0)
	check.Must(t, os.Chtimes(podDir(earlier.path("")).readyMarker("wrapped_v0"), longAgo, longAgo))

	r := newRig(t, Options{RootDir: earlier.opts.RootDir})
	r.set("", false)
	wantError(t, r.prepare(pod), `configmap "app" not found`)
	r.set("first", false)
	r.start(pod)
	check.Equal(t, "file", read(dir, "key"), "first")

	// Once checked, they are as good as any for the next agent.
	r = newRig(t, Options{RootDir: earlier.opts.RootDir})
	r.set("", false)
	r.start(pod)
	check.Must(t, r.cleanUp())
}

func TestTokensRenewBesideAnUnsupportedVolume(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, pod := newRig(t, Options{}), podWith(csiVolume, tokenVolume)
		record := r.path("volumes/kubernetes.io~csi/v0/vol_data.json")
		write(t, record, "{}")
		wantError(t, r.prepare(pod), `volume "v0" : csi is not supported`)
		_, err := r.configure(pod)
		wantError(t, err, "csi is not supported")

		r.set("second", true)
		synctest.Wait()
		check.Equal(t, "token", read(r.path("volumes/kubernetes.io~projected/v1/token")), "second")
		check.Equal(t, "the kubelet's record", read(record), "{}")
	})
}

func TestTokenIsPrivateIfItsReaderIsKnown(t *testing.T) {
	user, group := new(int64(os.Getuid())), new(int64(os.Getgid()))
	for name, c := range map[string]struct {
		pod  v1.PodSecurityContext
		init v1.SecurityContext
		want fs.FileMode
	}{
		"anyone":    {want: 0o644},
		"one user":  {pod: v1.PodSecurityContext{RunAsUser: user}, want: 0o600},
		"two users": {pod: v1.PodSecurityContext{RunAsUser: user}, init: v1.SecurityContext{RunAsUser: new(*user + 1)}, want: 0o644},
		"a group":   {pod: v1.PodSecurityContext{FSGroup: group}, want: 0o640},
	} {
		pod := podWith(tokenVolume)
		pod.Spec.SecurityContext, pod.Spec.InitContainers = &c.pod, []v1.Container{{SecurityContext: &c.init}}
		check.Equal(t, name, modeOf(t, newRig(t, Options{}).start(pod)[0].HostPath, "token"), c.want)
	}
}

func TestNestedMountPointSurvivesUpdates(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, pod := newRig(t, Options{}), podWith(configMapVolume, diskVolume)
		pod.Spec.Containers[0].VolumeMounts[1].MountPath = "/v0/conf.d/extra"
		dir := r.start(pod)[0].HostPath
		r.set("second", true)
		synctest.Wait()
		check.Equal(t, "mount points", names(t, filepath.Join(dir, "conf.d")), []string{"extra"})
	})
}

func TestEphemeralContainerGetsItsNestedMountPoint(t *testing.T) {
	r, pod := newRig(t, Options{}), podWith(configMapVolume, diskVolume)
	dir := r.start(pod)[0].HostPath
	debug := v1.Container{Name: "debug", VolumeMounts: []v1.VolumeMount{{Name: "v0", MountPath: "/app"}, {Name: "v1", MountPath: "/app/tmp"}}}
	pod = pod.DeepCopy()
	pod.Spec.EphemeralContainers = []v1.EphemeralContainer{{EphemeralContainerCommon: v1.EphemeralContainerCommon(debug)}}
	check.Must(t, r.ConfigureContainer(t.Context(), nodekit.ContainerArgs{Pod: pod, Container: &debug, Options: &nodekit.ContainerOptions{}}))
	check.Equal(t, "the mount point's entries", names(t, filepath.Join(dir, "tmp")), nil)
}

func TestFailedSourceHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, Options{})
		pod := podWith(v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{
			{ConfigMap: &v1.ConfigMapProjection{LocalObjectReference: v1.LocalObjectReference{Name: "app"}}},
			{DownwardAPI: &v1.DownwardAPIProjection{Items: []v1.DownwardAPIVolumeFile{
				{Path: "label", FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.labels['a']"}},
			}}},
		}}})
		dir := r.start(pod)[0].HostPath
		r.set("", true)
		pod = pod.DeepCopy()
		pod.Labels = map[string]string{"a": "set"}
		check.Must(t, r.UpdatePod(t.Context(), nodekit.PodArgs{Pod: pod}))
		time.Sleep(time.Minute)
		check.Equal(t, "files", []string{read(dir, "key"), read(dir, "label")}, []string{"first", "set"})
	})
}
