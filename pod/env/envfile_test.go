package env

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// emptyDir is a pod's volume named "env".
type emptyDir struct {
	*testing.T
	hook *Hook
	pod  *v1.Pod
	path string
}

func newEmptyDir(t *testing.T) emptyDir {
	hook, pod := newHook(t, Options{}), newPod()
	pod.Spec.Volumes = []v1.Volume{{Name: "env", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}}}
	path := filepath.Join(hook.opts.RootDir, "pods", string(pod.UID), "volumes/kubernetes.io~empty-dir/env")
	check.Must(t, os.MkdirAll(path, 0o750))
	return emptyDir{t, hook, pod, path}
}

func (d emptyDir) write(name, content string) {
	check.Must(d, os.WriteFile(filepath.Join(d.path, name), []byte(content), 0o600))
}

// read returns what a container gets for key K of a file, or the error.
func (d emptyDir) read(path string, optional bool) string {
	ref := &v1.FileKeySelector{VolumeName: "env", Path: path, Key: "K", Optional: &optional}
	d.pod.Spec.Containers[0].Env = []v1.EnvVar{{Name: "V", ValueFrom: &v1.EnvVarSource{FileKeyRef: ref}}}
	args := containerArgs(d.pod, "10.0.0.1")
	if err := d.hook.ConfigureContainer(d.Context(), args); err != nil {
		return err.Error()
	}
	return strings.Join(lines(args.Options.Env), " ")
}

func TestEnvFileSyntax(t *testing.T) {
	const bad = `couldn't parse env file "f" of volume "env": `
	const ofV = ` (env "V")`
	dir := newEmptyDir(t)
	for content, want := range map[string]string{
		"K='a b'":                              "V=a b",
		"K=a=b \n":                             "V=a=b",
		"K=''":                                 "V=",
		"K='1'\nK='2'":                         "V=1",
		`K='$(V) \n "#"' # why`:                `V=$(V) \n "#"`,
		"\ufeff# c\r\n\r\n  K='a\r\nb'\r\n":    "V=a\nb",
		"A='x\nK=inner\n'\nKK='no'\nK='outer'": "V=outer",
		"A='x'":                                `environment variable key "K" not found in file "f" of volume "env" (env "V")`,
		"A='x\n'\nsecret":                      bad + "line 3: expected KEY='value'" + ofV,
		"K ='secret'":                          bad + "line 1: whitespace before '=' is not allowed" + ofV,
		"\nK='secret":                          bad + "line 2: the quote is not closed" + ofV,
		"K='it's secret'":                      bad + "line 1: only a comment may follow the closing quote" + ofV,
		"K='\x00'":                             `the value of "V" has a NUL byte (env "V")`,
		strings.Repeat("\n", maxEnvFile+1):     bad + "it is larger than 1 MiB" + ofV,
	} {
		dir.write("f", content)
		if got := dir.read("f", false); got != want {
			t.Errorf("%.40q gives %q, want %q", content, got, want)
		}
	}
}

func TestOptionalVariableMayLackItsFileOrKey(t *testing.T) {
	dir := newEmptyDir(t)
	dir.write("other", "A='x'")
	check.Equal(t, "without the key", dir.read("other", true), "")
	check.Equal(t, "without the file", dir.read("missing", true), "")
	check.Contains(t, "a required one", dir.read("missing", false), "no such file")
}

func TestEnvFileIsWithinItsVolume(t *testing.T) {
	dir := newEmptyDir(t)
	dir.write("inside", "K='inside'")
	dir.write("../outside", "K='outside'")
	for name, target := range map[string]string{"absolute": "/inside", "up": "../outside", "host": filepath.Join(dir.path, "../outside")} {
		check.Must(t, os.Symlink(target, filepath.Join(dir.path, name)))
	}
	check.Equal(t, "an absolute link", dir.read("absolute", false), "V=inside")
	for _, path := range []string{"up", "host", "../outside"} {
		check.Contains(t, path, dir.read(path, false), "no such file")
	}
	check.Contains(t, "a directory", dir.read(".", true), "not a regular file")

	dir.pod.Spec.Volumes[0].EmptyDir = nil
	wantError(t, dir.hook.AdmitPod(t.Context(), nodekit.AdmitArgs{Pod: dir.pod}), "spec.containers[0].env[0].valueFrom.fileKeyRef.volumeName")
}
