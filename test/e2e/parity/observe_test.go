//go:build e2e

package parity

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/nodekit/nodekit/test/podgen"
	"github.com/nodekit/nodekit/test/testbed"
	"github.com/nodekit/nodekit/test/testbed/check"
)

// facts are what is seen of a pod, as values by their paths, such as "status.phase".
type facts map[string]string

// observe looks at a pod. One whose plot never comes to rest is taken as it was at the end of that.
func observe(t *testing.T, node *testbed.Node, c *podgen.Case, pod *testbed.Pod, atEnd *v1.Pod) facts {
	f, current := facts{}, pod.Get(t)
	if c.Unsteady {
		f.addOutline(atEnd)
	} else {
		f.addJSON(t, "status", encode(t, current.Status))
		f.addRuntime(t, node, current)
	}
	for _, event := range pod.Events(t) {
		// Those of probes depend on which came first, the probe or the server.
		isTimed := event.Reason == "Unhealthy" || c.Unsteady && event.Type == v1.EventTypeNormal && event.Reason != c.Until.Event
		if !c.Silent && !isTimed {
			f["events."+event.Reason] = event.Type
		}
	}
	return f.withoutChance(node, current)
}

func encode(t *testing.T, value any) string {
	encoded, err := json.Marshal(value)
	check.Must(t, err)
	return string(encoded)
}

// addOutline adds the part of a status that stays the same while a container keeps failing.
func (f facts) addOutline(pod *v1.Pod) {
	f["status.phase"], f["status.reason"], f["status.message"] = string(pod.Status.Phase), pod.Status.Reason, pod.Status.Message
	f["status.conditions[Ready].reason"] = testbed.Condition(pod, v1.PodReady).Reason
	if waiting := testbed.ContainerStatus(pod, "main").State.Waiting; waiting != nil && pod.Status.Phase != v1.PodFailed {
		f["status.containerStatuses[main].state.waiting.reason"] = waiting.Reason
	}
}

// addRuntime adds the CRI and OCI configuration that containerd holds and, for what runs, the
// files behind its mounts and its cgroup's values.
func (f facts) addRuntime(t *testing.T, node *testbed.Node, pod *v1.Pod) {
	cri := node.Runtime.CRI
	addConfig := func(at string, info map[string]string) {
		var held struct{ Config, RuntimeSpec json.RawMessage }
		check.Must(t, json.Unmarshal([]byte(info["info"]), &held))
		f.addJSON(t, at+".cri", string(held.Config))
		f.addJSON(t, at+".oci", cmp.Or(string(held.RuntimeSpec), "null"))
	}
	for _, sandbox := range node.Runtime.Sandboxes(t, pod.UID) {
		// One that has stopped is removed sooner or later.
		if sandbox.State == runtimeapi.PodSandboxState_SANDBOX_READY {
			answer, err := cri.PodSandboxStatus(t.Context(), &runtimeapi.PodSandboxStatusRequest{PodSandboxId: sandbox.Id, Verbose: true})
			check.Must(t, err)
			addConfig("sandbox", answer.Info)
			f.addCgroup("pod.cgroup", node.PodCgroup(pod))
		}
	}
	for _, container := range node.Runtime.Containers(t, pod.UID) {
		answer, err := cri.ContainerStatus(t.Context(), &runtimeapi.ContainerStatusRequest{ContainerId: container.Id, Verbose: true})
		check.Must(t, err)
		name := container.Metadata.Name
		at := "container[" + name + "]"
		addConfig(at, answer.Info)
		if container.State != runtimeapi.ContainerState_CONTAINER_RUNNING {
			continue
		}
		f.addCgroup(at+".cgroup", node.ContainerCgroup(pod, name))
		for _, mount := range answer.Status.Mounts {
			if strings.HasPrefix(mount.HostPath, node.RootDir) {
				f.addFiles(t, at+".files["+mount.ContainerPath+"]", mount.HostPath)
			}
		}
	}
}

// cgroupFiles are those of both versions that an agent or a runtime sets.
var cgroupFiles = strings.Fields(`cpu.shares cpu.cfs_quota_us cpu.cfs_period_us cpuset.cpus cpuset.mems pids.max
	memory.limit_in_bytes memory.memsw.limit_in_bytes memory.soft_limit_in_bytes
	cpu.weight cpu.max memory.max memory.min memory.low memory.high memory.swap.max memory.oom.group`)

func (f facts) addCgroup(at string, cgroup testbed.Cgroup) {
	for _, name := range cgroupFiles {
		if value, err := os.ReadFile(cgroup.File(name)); err == nil {
			f[at+"."+name] = strings.TrimSpace(string(value))
		}
	}
}

func (f facts) addFiles(t *testing.T, at, root string) {
	var system syscall.Statfs_t
	check.Must(t, syscall.Statfs(root, &system))
	if f[at+".type"] = fmt.Sprintf("%x", system.Type); f[at+".type"] == "1021994" { // tmpfs
		f[at+".size"] = fmt.Sprint(system.Blocks)
	}
	check.Must(t, filepath.Walk(root, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		var content []byte
		if info.Mode().IsRegular() {
			content, err = os.ReadFile(path)
		}
		target, _ := os.Readlink(path) // Most are no links.
		owner := info.Sys().(*syscall.Stat_t)
		f[at+path[len(root):]] = fmt.Sprintf("%v %d:%d %s%s", info.Mode(), owner.Uid, owner.Gid, target, content)
		return err
	}))
}

func (f facts) addJSON(t *testing.T, at, text string) {
	var value any
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	check.Must(t, decoder.Decode(&value))
	f.add(at, value)
}

// identities are the fields by which the elements of a list are known, whatever their order.
var identities = []string{"container_path", "destination", "mountPath", "key", "name", "type", "page_size", "pageSize"}

// unordered are the lists of strings whose order means nothing.
var unordered = regexp.MustCompile(`\.(env|masked_paths|maskedPaths|additionalGids)$`)

func (f facts) add(at string, value any) {
	switch value := value.(type) {
	case nil:
	case map[string]any:
		for key, inner := range value {
			f.add(at+"."+key, inner)
		}
	case []any:
		for i, element := range value {
			label := fmt.Sprint(i)
			if fields, ok := element.(map[string]any); ok {
				if j := slices.IndexFunc(identities, func(key string) bool { return fields[key] != nil }); j >= 0 {
					label = fmt.Sprint(fields[identities[j]])
				}
			} else if unordered.MatchString(at) {
				label, _, _ = strings.Cut(fmt.Sprint(element), "=")
			}
			f.add(at+"["+label+"]", element)
		}
	default:
		f[at] = fmt.Sprint(value)
	}
}

// byChance matches what differs between any two runs, even of one agent.
var byChance = regexp.MustCompile(strings.Join([]string{
	`\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)`, // a time
	`\.\.\d{4}(_\d\d){5}\.\d+`,                 // a version of a projected volume
	`[0-9a-f]{64}`,                             // a container's ID
	`[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}`,
	`kube-api-access-\w+`,
	`eyJ[\w.-]+`, // a token
	`/proc/\d+/`,
	`used: \d+`,                 // by the pods that were admitted first
	`/containers/\w+/[0-9a-f]+`, // the file of a termination message
}, "|"))

// withoutChance puts a mark in the place of times, IDs and addresses.
func (f facts) withoutChance(node *testbed.Node, pod *v1.Pod) facts {
	address := regexp.MustCompile(regexp.QuoteMeta(strings.TrimSuffix(node.PodCIDR, "0/24")) + `\d+`)
	isHostID := regexp.MustCompile(`\.(host_id|hostID)$`)
	plain := facts{}
	for key, value := range f {
		if isHostID.MatchString(key) && pod.Spec.HostUsers != nil {
			value = "*"
		}
		plain[byChance.ReplaceAllString(key, "*")] = address.ReplaceAllString(byChance.ReplaceAllString(value, "*"), "*")
	}
	return plain
}
