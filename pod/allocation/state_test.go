package allocation_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/allocation"
	"github.com/nodekit/nodekit/pod/lifecycle"
)

func (r *rig) read(path string) string {
	r.Helper()
	content, err := os.ReadFile(path)
	r.must(err)
	return string(content)
}

func (r *rig) write(path, content string) {
	r.Helper()
	r.must(errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(content), 0o600)))
}

func TestSampleIsReadAndLeftoversGo(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create(newPod("p", "cpu=1"))
		r.stop()
		r.resize("p", "cpu=5")
		r.write(r.stateFile(), r.read("testdata/allocations-v1.json"))
		r.start()
		r.want("p", "Running Pending Infeasible 2/2/0#0")

		r.pods.Remove("p")
		advance(0)
		if left := r.read(r.stateFile()); left != `{"version":1,"state":{}}`+"\n" {
			r.Errorf("left: %s", left)
		}
	})
}

func TestDamagedFileIsSetAside(t *testing.T) {
	for _, damaged := range []string{"", `{"version":1,"state":{"p":{"contai`, `{"version":1,"state":{"p":7}}`} {
		withRig(t, func(r *rig) {
			r.create(newPod("p", "cpu=1"))
			r.resize("p", "cpu=2")
			r.resize("p", "cpu=5")
			r.stop()
			r.write(r.stateFile(), damaged)
			r.start()
			r.want("p", "Running Pending Infeasible 2/2/0#0")
			if aside := r.read(r.stateFile() + ".damaged"); aside != damaged {
				r.Errorf("set aside %q, want %q", aside, damaged)
			}
		})
	}
}

func TestFileOfALaterReleaseIsRefusedUntouched(t *testing.T) {
	withRig(t, func(r *rig) {
		const content = `{"version":2,"state":[]}`
		r.stop()
		r.write(r.stateFile(), content)
		opts := r.opts
		opts.Containers = struct{ nodekit.ContainerUpdater }{}
		m, err := allocation.New(r.node.Load, new(lifecycle.Control), opts)
		r.must(err)
		if err := m.Run(r.Context()); err == nil || !strings.Contains(err.Error(), r.stateFile()) {
			r.Errorf("Run gave %v", err)
		}
		// Hooks may be called until the agent has stopped.
		ctx, end := r.Context(), nodekit.EndArgs{UID: "p"}
		m.RestorePod(ctx, nodekit.RestoreArgs{Pod: newPod("p", "cpu=1")})
		m.AllocatePod(ctx, nodekit.AllocateArgs{Pod: newPod("p", "cpu=2"), State: &nodekit.PodState{}})
		r.must(errors.Join(m.ReleasePod(ctx, end), m.CleanUpPod(ctx, end)))
		if now := r.read(r.stateFile()); now != content {
			r.Errorf("it has become %s", now)
		}
	})
}

func TestRecordFromBeforeAKubeletsResizeIsIgnored(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create(newPod("p", "cpu=1"))
		r.resize("p", "cpu=2")
		outdated := r.read(r.stateFile())
		r.resize("p", "cpu=3")
		r.stop()
		r.write(r.stateFile(), outdated)
		r.resize("p", "cpu=2")
		r.start()
		r.want("p", "Running 2/2/0#0")
	})
}

// Whatever the file holds, the agent starts, and a resize ends at what was desired.
func FuzzStateFile(f *testing.F) {
	sample, err := os.ReadFile("testdata/allocations-v1.json")
	if err != nil {
		f.Fatal(err)
	}
	f.Add(string(sample))
	f.Add(string(sample[:len(sample)/2]))
	for _, record := range []string{
		"null", `{"generation":2}`, `{"generation":2,"containers":{"b":{}}}`, `{"generation":-1,"containers":{"a":null}}`,
		`{"generation":2,"containers":{"a":{"allocated":{"requests":{"cpu":"-4","pods":"9"}},"applied":{"limits":{"memory":"99E"}}}}}`,
		`{"generation":2,"containers":{"a":{"allocated":{"requests":{"cpu":"1e30"}}}}}`, `{"containers":{"a":{"allocated":{"requests":{"cpu":"x"}}}}}`,
	} {
		f.Add(`{"version":1,"state":{"p":` + record + `}}`)
	}
	f.Fuzz(func(t *testing.T, content string) {
		withRig(t, func(r *rig) {
			r.create(newPod("p", "cpu=1"))
			r.stop()
			r.resize("p", "cpu=1234m")
			r.write(r.stateFile(), content)
			var envelope struct{ Version int }
			if json.Unmarshal([]byte(content), &envelope) == nil && envelope.Version > 1 {
				m, err := allocation.New(r.node.Load, new(lifecycle.Control), r.opts)
				ended, end := context.WithCancel(r.Context())
				end()
				if r.must(err); m.Run(ended) == nil {
					r.Error("a file of a later release was accepted")
				}
				return
			}
			r.start()
			if strings.Contains(strings.ToLower(content), "podlevel") && r.pods.Get("p").Status.Phase == v1.PodRunning {
				return // It may rightly say that the resize is infeasible.
			}
			r.want("p", "Running 1234m/1234m/0#0")
			r.create(newPod("too much", "cpu=2767m"))
			r.want("too much", "Failed OutOfcpu")
		})
	})
}

// The sample is from kubelet 1.34.3, which refuses to start if the checksum is wrong.
func TestKubeletsRecordIsWrittenAsItWould(t *testing.T) {
	withRig(t, func(r *rig) {
		pod := newPod("p", "", "cpu=50m memory=64Mi", "")
		pod.UID = "9d64008a-85aa-4415-a1c3-514bbef24156"
		for i, name := range []string{"init", "main", "sidecar"} {
			pod.Spec.Containers[i].Name = name
		}
		pod.Spec.Containers[1].ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: v1.ResourceMemory, RestartPolicy: v1.RestartContainer}}
		r.create(pod, newPod("plain", "cpu=1"))
		want, err1 := os.ReadFile("testdata/actuated_pods_state")
		got, err2 := os.ReadFile(filepath.Join(r.opts.RootDir, "actuated_pods_state"))
		if r.must(errors.Join(err1, err2)); string(got) != string(want) {
			r.Errorf("got %s", got)
		}
	})
}

func TestKubeletIsToldWhatAPendingResizeLacks(t *testing.T) {
	withRig(t, func(r *rig) {
		r.stop()
		file, sample := filepath.Join(r.opts.RootDir, "allocated_pods_state"), r.read("testdata/actuated_pods_state")
		r.write(file, sample)
		r.start()
		r.create(newPod("p", "cpu=1"))
		r.resize("p", "cpu=5")
		got := r.read(file)
		for _, want := range []string{`"p":{"ContainerResources":{"a":{"requests":{"cpu":"1"}}}}`, `"sidecar":{}`} {
			if !strings.Contains(got, strings.Trim(fmt.Sprintf("%q", want), `"`)) {
				r.Errorf("%s lacks %s", got, want)
			}
		}
		r.pods.Remove("p")
		if advance(0); r.read(file) != sample {
			r.Errorf("left: %s", r.read(file))
		}
	})
}

func TestDamagedKubeletsRecordIsNotVouchedFor(t *testing.T) {
	withRig(t, func(r *rig) {
		r.stop()
		file, damaged := filepath.Join(r.opts.RootDir, "actuated_pods_state"), strings.Replace(r.read("testdata/actuated_pods_state"), "50m", "90m", 1)
		r.write(file, damaged)
		r.start()
		r.create(newPod("p", "cpu=1"))
		r.resize("p", "cpu=2")
		if strings.Contains(r.read(file), "90m") || r.read(file+".damaged") != damaged {
			r.Errorf("the file is now %s", r.read(file))
		}
	})
}

func TestPodThatIsNeverResizedCostsNoFile(t *testing.T) {
	withRig(t, func(r *rig) {
		r.create(newPod("p", "cpu=1"))
		r.start()
		r.pods.Remove("p")
		advance(0)
		for _, name := range []string{"nodekit/allocations.json", "allocated_pods_state", "actuated_pods_state"} {
			if _, err := os.Stat(filepath.Join(r.opts.RootDir, name)); !errors.Is(err, fs.ErrNotExist) {
				r.Errorf("%s: %v", name, err)
			}
		}
	})
}
