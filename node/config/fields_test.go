package config

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/node/preflight"
	"github.com/nodekit/nodekit/test/testbed/check"
)

var update = flag.Bool("update", false, "rewrite the generated part of docs/configuration.md")

func TestEveryFieldIsClassed(t *testing.T) {
	unseen := make(map[string]bool)
	for _, f := range fields {
		if unseen[f.path] {
			t.Errorf("%s is classed twice", f.path)
		}
		unseen[f.path] = true
	}
	var walk func(prefix string, typ reflect.Type)
	walk = func(prefix string, typ reflect.Type) {
		for name, f := range jsonFields(typ) {
			switch path := prefix + name; {
			case unseen[path]:
				delete(unseen, path)
			case path == "apiVersion" || path == "kind":
			case f.Type.Kind() == reflect.Struct && len(jsonFields(f.Type)) > 0:
				walk(path+".", f.Type)
			default:
				t.Errorf("%s is not classed in fields.go", path)
			}
		}
	}
	walk("", reflect.TypeFor[v1beta1.KubeletConfiguration]())
	for path := range unseen {
		t.Errorf("%s is not a field", path)
	}
}

// testdata/kubelet-flags.txt has each flag of kubelet 1.34 with a value of its type.
func TestEveryKubeletFlagIsAccepted(t *testing.T) {
	data, err := os.ReadFile("testdata/kubelet-flags.txt")
	if err != nil {
		t.Fatal(err)
	}
	set := pflag.NewFlagSet("agent", pflag.ContinueOnError)
	AddFlags(set)
	if err := set.Parse(strings.Fields(string(data))); err != nil || set.NArg() > 0 {
		t.Fatalf("error %v, left over %q", err, set.Args())
	}
	set.VisitAll(func(f *pflag.Flag) {
		if !f.Changed {
			t.Errorf("the kubelet has no --%s", f.Name)
		}
	})
}

func TestEachGateHasOneClass(t *testing.T) {
	gates := knownGates()
	slices.Sort(gates)
	equal(t, "gates", gates, slices.Compact(slices.Clone(gates)))
	for _, gate := range invisibleGates {
		if !slices.Contains(gatesAlwaysOn, gate) {
			t.Errorf("%s is not always on", gate)
		}
	}
}

func TestManualIsCurrent(t *testing.T) {
	check.Generated(t, "../../docs/configuration.md", "go test ./node/config -update", referenceTables(), *update)
}

func referenceTables() string {
	var out strings.Builder
	defaults := defaultConfiguration()
	for _, section := range []struct {
		class class
		title string
	}{
		{supported, "Supported fields"},
		{ignored, "Ignored fields\n\nOne that doesn't have its default is named in the warning at start-up, and fails `--check`."},
		{unused, "Fields that have no effect\n\nThey are named too, but pass `--check`."},
		{irrelevant, "Fields that are not this node's concern\n\nThey tune machinery that nodekit doesn't need, and are accepted in silence."},
	} {
		fmt.Fprintf(&out, "\n## %s\n\n| Field | Flag | Default | Notes |\n|---|---|---|---|\n", section.title)
		for _, f := range fields {
			if f.class == section.class {
				fmt.Fprintf(&out, "| `%s` | %s | %s | %s |\n", f.path, code("--", f.flag), code("", shown(f.in(defaults))), f.note)
			}
		}
	}

	out.WriteString("\n## Flags without a field\n\n| Flag | Default | Meaning |\n|---|---|---|\n")
	set := pflag.NewFlagSet("agent", pflag.ContinueOnError)
	AddFlags(set)
	set.VisitAll(func(flag *pflag.Flag) {
		if !flag.Hidden && !slices.ContainsFunc(fields, func(f field) bool { return f.flag == flag.Name }) {
			_, usage := pflag.UnquoteUsage(flag)
			fmt.Fprintf(&out, "| `--%s` | %s | %s |\n", flag.Name, code("", flag.DefValue), strings.ReplaceAll(usage, "*", `\*`))
		}
	})
	out.WriteString("\nThese are accepted, and named in the warning:\n\n| Flag | `--check` | Consequence |\n|---|---|---|\n")
	writeEffects(&out, "--", inertEffects)
	others := slices.DeleteFunc(slices.Concat(inertSwitches, inertFlags), func(name string) bool { return inertEffects[name] != effect{} })
	fmt.Fprintf(&out, "| %s | %s | They tune cAdvisor or a log's buffer. |\n", codeList("--", others), preflight.NoEffect)

	visible := slices.DeleteFunc(slices.Clone(gatesAlwaysOn), func(gate Gate) bool { return slices.Contains(invisibleGates, gate) })
	fmt.Fprintf(&out, "\n## Feature gates\n\nA gate that is set against what is listed here is named in the warning. "+
		"Kubernetes 1.34's other gates don't concern a node, and are accepted in silence.\n\n"+
		"| State | Gates |\n|---|---|\n| As set | %s |\n| Always on; off fails `--check` | %s |\n| Always on; off has no effect | %s |\n",
		codeList("", slices.Collect(maps.Keys(switchableGates))), codeList("", visible), codeList("", invisibleGates))
	out.WriteString("\nThese are always off:\n\n| Gate | `--check`, if it is on | Consequence |\n|---|---|---|\n")
	writeEffects(&out, "", gatesAlwaysOff)
	return out.String()
}

func writeEffects[T ~string](out *strings.Builder, prefix string, effects map[T]effect) {
	for _, name := range slices.Sorted(maps.Keys(effects)) {
		fmt.Fprintf(out, "| %s | %s | %s |\n", code(prefix, string(name)), effects[name].outcome, effects[name].consequence)
	}
}

// shown returns a default as it would be written in a file, or "" if it is empty.
func shown(value reflect.Value) string {
	if value.IsZero() && value.Kind() != reflect.Bool {
		return ""
	}
	data, _ := json.Marshal(value.Interface())
	return strings.NewReplacer(`":`, ": ", `"`, "", ",", ", ").Replace(string(data))
}

func code(prefix, text string) string {
	if text == "" {
		return ""
	}
	return "`" + prefix + text + "`"
}

func codeList[T ~string](prefix string, names []T) string {
	var items []string
	for _, name := range slices.Sorted(slices.Values(names)) {
		items = append(items, code(prefix, string(name)))
	}
	return strings.Join(items, ", ")
}
