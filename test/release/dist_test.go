//go:build e2e

package release

import (
	"bytes"
	"debug/buildinfo"
	"debug/elf"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

func TestArchives(t *testing.T) {
	dist := shell{dir: t.TempDir()}
	shell{checkout, []string{"GOPROXY=off", "MAKEFLAGS="}}.run(t, "make", "dist", "DIST="+dist.dir, "VERSION="+version)
	verified := dist.run(t, "sha256sum", "--check", "--strict", "SHA256SUMS")

	agents := map[string]string{}
	for arch, machine := range map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64} {
		name := "nodeagent-" + version + "-linux-" + arch
		check.Contains(t, "what SHA256SUMS covers", verified, name+".tar.gz")
		check.Equal(t, "the files of "+name, strings.Fields(dist.run(t, "tar", "-xvf", name+".tar.gz")), []string{
			name + "/", name + "/LICENSE", name + "/THIRD_PARTY_LICENSES", name + "/nodeagent", name + "/nodeagent.service",
		})
		notices, err := os.ReadFile(filepath.Join(dist.dir, name, "THIRD_PARTY_LICENSES"))
		check.Must(t, err)
		agents[arch] = filepath.Join(dist.dir, name, "nodeagent")
		checkPortable(t, agents[arch], machine)
		checkCredited(t, agents[arch], string(notices))
	}

	agent := agents[runtime.GOARCH]
	t.Run("version", func(t *testing.T) { checkVersion(t, agent) })
	t.Run("flags", func(t *testing.T) { checkFlags(t, agent) })
	t.Run("pod", func(t *testing.T) {
		node := testbed.SharedCluster(t).AddNode(t, testbed.NodeOptions{Stopped: true})
		node.StartAgentBinary(t, agent)
		node.WaitReady(t)
		spec := testbed.NewPod("hello", testbed.Shell("main", "echo hello"))
		spec.Spec.RestartPolicy = v1.RestartPolicyNever
		pod := node.CreatePod(t, spec)
		pod.WaitPhase(t, v1.PodSucceeded)
		check.Equal(t, "the pod's log", pod.Logs(t, "main"), "hello\n")
	})
}

// checkPortable requires a static, stripped binary with no trace of where it was built.
func checkPortable(t *testing.T, agent string, machine elf.Machine) {
	t.Helper()
	content, err := os.ReadFile(agent)
	check.Must(t, err)
	binary, err := elf.NewFile(bytes.NewReader(content))
	check.Must(t, err)
	check.Equal(t, "the machine of "+agent, binary.Machine, machine)
	if slices.ContainsFunc(binary.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP || p.Type == elf.PT_DYNAMIC }) {
		t.Errorf("%s is linked dynamically", agent)
	}
	if binary.Section(".symtab") != nil || binary.Section(".debug_info") != nil {
		t.Errorf("%s is not stripped", agent)
	}
	if modules := (shell{}).run(t, "go", "env", "GOMODCACHE"); bytes.Contains(content, []byte(modules+"/k8s.io")) {
		t.Errorf("%s names %s", agent, modules)
	}
}

func checkCredited(t *testing.T, agent, notices string) {
	t.Helper()
	build, err := buildinfo.ReadFile(agent)
	check.Must(t, err)
	for _, module := range build.Deps {
		if !strings.Contains(notices, module.Path+"@"+module.Version) {
			t.Errorf("%s comes without the licence of %s", agent, module.Path)
		}
	}
}

// checkFlags requires that the agent accept every flag ever listed, and offer none that is not listed.
func checkFlags(t *testing.T, agent string) {
	t.Helper()
	listed := strings.Fields(shell{}.run(t, "cat", "testdata/own-flags.txt", checkout+"/node/config/testdata/kubelet-flags.txt"))
	shell{}.run(t, agent, append(listed, "--version")...)

	usage := shell{}.run(t, "sh", "-c", `"$0" --help 2>&1`, agent)
	offered := regexp.MustCompile(`(?m)^ +(?:-\w, )?(--[\w-]+)`).FindAllStringSubmatch(usage, -1)
	if len(offered) == 0 {
		t.Errorf("--help shows no flags:\n%s", usage)
	}
	for _, flag := range offered {
		if !slices.ContainsFunc(listed, func(l string) bool { return strings.HasPrefix(l+"=", flag[1]+"=") }) {
			t.Errorf("testdata/own-flags.txt lacks %s", flag[1])
		}
	}
}
