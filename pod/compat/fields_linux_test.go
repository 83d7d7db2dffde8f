package compat_test

import (
	"errors"
	"flag"
	"fmt"
	"iter"
	"reflect"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/pod/compat"
	"github.com/nodekit/nodekit/pod/env"
	"github.com/nodekit/nodekit/pod/volume"
	"github.com/nodekit/nodekit/test/podfields"
	"github.com/nodekit/nodekit/test/testbed/check"
)

var update = flag.Bool("update", false, "rewrite the generated part of docs/compatibility.md")

// A use is a field at one place in a PodSpec.
type use struct {
	key   string // Type.field
	name  string
	steps []reflect.StructField
}

func classes(t *testing.T) map[string]podfields.Class {
	byKey := map[string]podfields.Class{}
	for _, row := range podfields.Table {
		for typ := range strings.FieldsSeq(row.Types) {
			for field := range strings.FieldsSeq(row.Fields) {
				if byKey[typ+"."+field] != "" {
					t.Errorf("%s.%s is classed twice", typ, field)
				}
				byKey[typ+"."+field] = row.Class
			}
		}
	}
	return byKey
}

// uses yields every field of a PodSpec, going down into the supported ones.
func uses(classes map[string]podfields.Class) iter.Seq[use] {
	var all []use
	var walk func(typ reflect.Type, steps []reflect.StructField)
	walk = func(typ reflect.Type, steps []reflect.StructField) {
		for typ.Kind() == reflect.Pointer || typ.Kind() == reflect.Slice {
			typ = typ.Elem()
		}
		if typ.Kind() != reflect.Struct || typ.PkgPath() != reflect.TypeFor[v1.Pod]().PkgPath() {
			return
		}
		for _, field := range reflect.VisibleFields(typ) {
			if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != "" {
				u := use{typ.Name() + "." + name, name, append(slices.Clone(steps), field)}
				if all = append(all, u); classes[u.key] == podfields.Supported {
					walk(field.Type, u.steps)
				}
			}
		}
	}
	walk(reflect.TypeFor[v1.PodSpec](), nil)
	return slices.Values(all)
}

func TestEveryFieldIsClassed(t *testing.T) {
	classes, seen := classes(t), map[string]bool{}
	for u := range uses(classes) {
		if classes[u.key] == "" && !seen[u.key] {
			t.Errorf("%s is not classed in test/podfields", u.key)
		}
		seen[u.key] = true
	}
	for key := range classes {
		if !seen[key] {
			t.Errorf("%s is not a field", key)
		}
	}
}

// fill gives a value some content, and returns the innermost part of that.
func fill(value reflect.Value) reflect.Value {
	switch value.Kind() {
	case reflect.Pointer:
		value.Set(reflect.New(value.Type().Elem()))
		return fill(value.Elem())
	case reflect.Slice:
		if value.Len() == 0 {
			value.Set(reflect.MakeSlice(value.Type(), 1, 1))
		}
		return fill(value.Index(0))
	case reflect.String:
		value.SetString("Other")
	default:
	}
	return value
}

func TestRefusedFieldsAreRefusedByName(t *testing.T) {
	environment, err1 := env.New(env.Options{})
	volumes, err2 := volume.New(volume.Options{RootDir: t.TempDir()})
	guard, err3 := compat.New(compat.Options{Vetters: []nodekit.Admitter{environment, volumes}})
	if err := errors.Join(err1, err2, err3); err != nil {
		t.Fatal(err)
	}
	classes := classes(t)
	for u := range uses(classes) {
		if classes[u.key] != podfields.Refused {
			continue
		}
		pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{VolumeMounts: []v1.VolumeMount{{}}}}}}
		if err := guard.Check(t.Context(), pod); err != nil {
			t.Fatal(err)
		}
		value := reflect.ValueOf(&pod.Spec).Elem()
		for _, step := range u.steps {
			value = fill(value.FieldByIndex(step.Index))
		}
		err := guard.Check(t.Context(), pod)
		if _, ok := errors.AsType[*nodekit.RefusalError](err); !ok || !strings.Contains(err.Error(), "."+u.name) {
			t.Errorf("%s under spec.%s gives %v", u.key, u.steps[0].Name, err)
		}
	}
}

func TestManualIsCurrent(t *testing.T) {
	check.Generated(t, "../../docs/compatibility.md", "go test ./pod/compat -update", reference(), *update)
}

func reference() string {
	var out strings.Builder
	for _, class := range []podfields.Class{podfields.Refused, podfields.Elsewhere, podfields.Supported} {
		fmt.Fprintf(&out, "\n### Fields that are %s\n\n| Type | Fields | Note |\n|---|---|---|\n", class)
		for _, row := range podfields.Table {
			if row.Class == class {
				fmt.Fprintf(&out, "| %s | `%s` | %s |\n", strings.ReplaceAll(row.Types, " ", ", "), strings.ReplaceAll(row.Fields, " ", "`, `"), row.Note)
			}
		}
	}
	return out.String()
}
