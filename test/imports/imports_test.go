// Package imports holds the rules for what may import what, which keep each
// package usable alone.
package imports

import (
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
)

const module = "github.com/nodekit/nodekit"

// allowed are the only imports between public packages. Besides these, any may
// import the root package, internal/, and the packages of its own directory tree.
var allowed = map[string][]string{
	"csi":            {"registration"},
	"deviceplugin":   {"registration"},
	"draplugin":      {"registration"},
	"node/config":    {"node/eviction", "node/preflight"},
	"node/stats":     {"prober"},
	"pod/criruntime": {"criclient", "pod/lifecycle", "pod/logs"},
	"pod/lifecycle":  {"prober", "status"},
	"pod/offline":    {"pod/store"},
	"pod/source":     {"pod/store"},
}

const (
	clientGo   = "k8s.io/client-go/"
	cri        = "k8s.io/cri-api"
	ebpf       = "github.com/cilium/ebpf"
	grpc       = "google.golang.org/grpc"
	prometheus = "github.com/prometheus/"
	// These would add to every node's memory, whether or not it traces or logs JSON.
	gateway = "github.com/grpc-ecosystem/grpc-gateway"
	zap     = "go.uber.org/zap"
	// otelSDK is for node/tracing and the assemblies alone.
	otelSDK = "go.opentelemetry.io/otel/sdk"
)

// neverLinked is what a package must not pull in, even indirectly.
var neverLinked = map[string][]string{
	".":               {clientGo, cri, ebpf, grpc, prometheus},
	"cpumanager":      {clientGo, cri, ebpf, grpc, prometheus},
	"memorymanager":   {clientGo, cri, ebpf, grpc}, // The kubelet's configuration types link Prometheus.
	"topologymanager": {clientGo, cri, ebpf, grpc, prometheus},
	"deviceplugin":    {clientGo, ebpf, prometheus},
	"memoryqos":       {clientGo, cri, ebpf, grpc, prometheus},
	"csi":             {cri, ebpf, prometheus},
	"prober":          {clientGo, cri, ebpf, prometheus},
	"podwatch":        {clientGo, cri, ebpf, prometheus},
	"status":          {cri, ebpf, grpc, prometheus},
	"criclient":       {otelSDK, prometheus},
	"draplugin":       {prometheus},
	"pod/env":         {cri, ebpf, grpc},
	"pod/lifecycle":   {cri, ebpf, otelSDK, prometheus},
	"pod/offline":     {cri, ebpf, grpc, prometheus},

	"node/metrics": {clientGo, cri, ebpf},
	"node/server":  {cri, ebpf, otelSDK},
	"node/logging": {cri, ebpf, grpc, zap},
	"node/tracing": {clientGo, cri, ebpf, gateway},
	"agent/core":   {cri, ebpf},

	"examples/processagent": {cri, ebpf},
	"examples/nodeagent":    {"k8s.io/kubernetes", "github.com/google/cadvisor", gateway, zap},
}

type goPackage struct{ imports, deps []string }

// list returns the module's packages, by their directories.
var list = sync.OnceValues(func() (map[string]goPackage, error) {
	out, err := exec.Command("go", "list", "-f", `{{.ImportPath}}|{{join .Imports " "}}|{{join .Deps " "}}`, module+"/...").Output()
	all := map[string]goPackage{}
	for line := range strings.Lines(string(out)) {
		parts := strings.Split(line, "|")
		dir, _ := local(parts[0])
		all[dir] = goPackage{strings.Fields(parts[1]), strings.Fields(parts[2])}
	}
	return all, err
})

func local(path string) (dir string, ok bool) {
	if path == module {
		return ".", true
	}
	return strings.CutPrefix(path, module+"/")
}

func packages(t *testing.T) map[string]goPackage {
	all, err := list()
	if err != nil {
		t.Fatal(err)
	}
	return all
}

// component is the public package whose directory tree holds dir.
func component(dir string) string {
	parts := strings.Split(dir, "/")
	if parts[0] == "pod" || parts[0] == "node" {
		return parts[0] + "/" + parts[1]
	}
	return parts[0]
}

func TestImportsWithinTheModule(t *testing.T) {
	for dir, p := range packages(t) {
		for _, path := range p.imports {
			target, ok := local(path)
			switch from, to := component(dir), component(target); {
			case !ok, from == "test", to == ".", from == to:
			case from == "examples":
				if strings.Contains("/"+target+"/", "/internal/") {
					t.Errorf("%s imports %s, which a copy of it could not", dir, target)
				}
			case from == "agent":
				// Whatever it does, a vendor can do. Its subpackages may share helpers with the parts.
				if dir == "agent" && to == "internal" {
					t.Errorf("%s imports %s, which a vendor could not", dir, target)
				}
			case to == "internal" && from != ".":
			case !slices.Contains(allowed[from], target):
				t.Errorf("%s may not import %s", dir, target)
			}
		}
	}
}

func TestWhatIsLinked(t *testing.T) {
	all := packages(t)
	for dir, prefixes := range neverLinked {
		if len(all[dir].deps) == 0 {
			t.Errorf("%s is not a package", dir)
		}
		for _, prefix := range prefixes {
			if i := slices.IndexFunc(all[dir].deps, func(dep string) bool { return strings.HasPrefix(dep, prefix) }); i >= 0 {
				t.Errorf("%s links %s", dir, all[dir].deps[i])
			}
		}
	}
}
