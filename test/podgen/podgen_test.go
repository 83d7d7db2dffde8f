package podgen_test

import (
	"reflect"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/nodekit/nodekit/test/podfields"
	"github.com/nodekit/nodekit/test/podgen"
	"github.com/nodekit/nodekit/test/testbed/check"
)

var world = podgen.World{Image: "a", OtherImage: "b", HostDir: "/host", Driver: "driver"}

// key names a field. The API server allows an ephemeral container only some of a container's.
func key(typ, field string) string {
	return strings.Replace(typ, "EphemeralContainer", "Container", 1) + "." + field
}

// noteSet adds the fields that a value sets, at any depth.
func noteSet(set sets.Set[string], value reflect.Value) {
	switch value = reflect.Indirect(value); value.Kind() {
	case reflect.Slice:
		for _, element := range value.Seq2() {
			noteSet(set, element)
		}
	case reflect.Struct:
		for _, field := range reflect.VisibleFields(value.Type()) {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			if name != "" && !value.FieldByIndex(field.Index).IsZero() {
				set.Insert(key(value.Type().Name(), name))
				noteSet(set, value.FieldByIndex(field.Index))
			}
		}
	default:
	}
}

func TestEverySupportedFieldIsGenerated(t *testing.T) {
	set := sets.New[string]()
	for seed := range uint64(500) {
		c, err := podgen.Generate(seed, world)
		check.Must(t, err)
		c.Pod.Spec.NodeName = "the test's"
		if c.Debugger != nil {
			c.Pod.Spec.EphemeralContainers = []v1.EphemeralContainer{*c.Debugger}
		}
		noteSet(set, reflect.ValueOf(c.Pod.Spec))
	}
	// A host without AppArmor refuses it, and the test bed loads no profile into one that has it.
	set.Insert("AppArmorProfile.localhostProfile")
	// It crashes kubelet 1.34. Package csi tests it.
	set.Insert("VsphereVirtualDiskVolumeSource.storagePolicyName")

	for _, row := range podfields.Table {
		for typ := range strings.FieldsSeq(row.Types) {
			for field := range strings.FieldsSeq(row.Fields) {
				if row.Class == podfields.Supported && !set.Has(key(typ, field)) {
					t.Errorf("no plot or trait in traits.yaml sets %s.%s", typ, field)
				}
			}
		}
	}
}

func TestSeedGivesTheSamePod(t *testing.T) {
	for seed := range uint64(5) {
		first, err := podgen.Generate(seed, world)
		check.Must(t, err)
		second, err := podgen.Generate(seed, world)
		check.Must(t, err)
		check.Equal(t, "the case", second, first)
	}
}
