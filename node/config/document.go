package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"reflect"
	"slices"
	"strings"

	goyaml "go.yaml.in/yaml/v2"
	"k8s.io/kubelet/config/v1beta1"
	"sigs.k8s.io/yaml"
)

const maxFileSize = 1 << 20

// object is a JSON object whose values are still encoded. Unlike a struct, it
// tells an explicit false, 0 or null from a key that is absent.
type object map[string]json.RawMessage

// readDocument returns a configuration file as JSON that is sure to decode. Keys
// that are unknown or hold the wrong type are reported and left out.
func readDocument(path string, r *report) (json.RawMessage, error) {
	data, err := readLimited(path)
	if err != nil {
		return nil, err
	}
	doc, err := yaml.YAMLToJSON(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	var header object
	if json.Unmarshal(doc, &header) != nil || string(header["apiVersion"]) != `"`+apiVersion+`"` || string(header["kind"]) != `"`+kind+`"` {
		return nil, fmt.Errorf("%s: must have \"apiVersion: %s\" and \"kind: %s\"", path, apiVersion, kind)
	}
	warnOfLostText(path, data, r)
	return checker{path, r}.check("", doc, reflect.TypeFor[v1beta1.KubeletConfiguration]()), nil
}

func readLimited(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("%s: is larger than 1 MiB", path)
	}
	return data, err
}

// warnOfLostText warns of what the kubelet accepts but drops: a repeated key's
// earlier values, and every document after the first.
func warnOfLostText(path string, data []byte, r *report) {
	decoder := goyaml.NewDecoder(bytes.NewReader(data))
	decoder.SetStrict(true)
	var first any
	if repeats, ok := errors.AsType[*goyaml.TypeError](decoder.Decode(&first)); ok {
		for _, repeat := range repeats.Errors {
			r.warnf("%s: %s; the last value counts", path, repeat)
		}
	}
	for {
		var next any
		err := decoder.Decode(&next)
		if errors.Is(err, io.EOF) {
			return
		}
		if err != nil || next != nil {
			r.warnf("%s: only the first YAML document is read", path)
			return
		}
	}
}

// checker holds one file against the Go types, value by value, so that every
// mistake is found and named rather than only the first.
type checker struct {
	file string
	r    *report
}

// check returns the usable part of value, or nil if there is none.
func (c checker) check(path string, value json.RawMessage, t reflect.Type) json.RawMessage {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	decodesItself := reflect.PointerTo(t).Implements(reflect.TypeFor[json.Unmarshaler]())
	var (
		members object
		items   []json.RawMessage
	)
	// A list is replaced whole, so its items have no origin of their own.
	if path != "" && !strings.Contains(path, "[") {
		c.r.origins[path] = c.file
	}
	switch {
	case string(value) == "null":
		return value
	case !decodesItself && (t.Kind() == reflect.Struct || t.Kind() == reflect.Map) && json.Unmarshal(value, &members) == nil:
		return c.checkObject(path, members, t)
	case t.Kind() == reflect.Slice && json.Unmarshal(value, &items) == nil:
		for i, item := range items {
			items[i] = c.check(indexed(path, i), item, t.Elem())
		}
		return encode(slices.DeleteFunc(items, func(item json.RawMessage) bool { return item == nil }))
	}
	if decodes(value, t) {
		return value
	}
	want := describeType(t)
	if decodes(bytes.Trim(value, `"`), t) {
		want += ", without quotes"
	}
	c.r.errorf(path, "must be %s", want)
	return nil
}

func decodes(value json.RawMessage, t reflect.Type) bool {
	return json.Unmarshal(value, reflect.New(t).Interface()) == nil
}

func (c checker) checkObject(path string, members object, t reflect.Type) json.RawMessage {
	var known map[string]reflect.StructField
	if t.Kind() == reflect.Struct {
		known = jsonFields(t)
	}
	if path != "" {
		path += "."
	}
	usable := make(object, len(members))
	for _, key := range slices.Sorted(maps.Keys(members)) {
		var value json.RawMessage
		if t.Kind() == reflect.Map {
			value = c.check(path+key, members[key], t.Elem())
		} else if f, ok := known[key]; ok {
			value = c.check(path+key, members[key], f.Type)
		} else {
			c.r.warnf("%s: unknown field %q is ignored%s", c.file, path+key, suggestion(key, slices.Collect(maps.Keys(known))))
		}
		if value != nil {
			usable[key] = value
		}
	}
	return encode(usable)
}

// describeType says what a value of type t looks like. Messages use it in place
// of the decoder's error, which speaks of Go and may quote a secret.
func describeType(t reflect.Type) string {
	switch t.Name() {
	case "Duration", "TimeOrMetaDuration":
		return `a duration with a unit, such as "90s"`
	case "Quantity", "QuantityValue":
		return `a quantity, such as "100Mi"`
	case "Time":
		return "a time in RFC 3339 form"
	}
	switch t.Kind() {
	case reflect.Bool:
		return "true or false"
	case reflect.String:
		return "a string (put numbers in quotes)"
	case reflect.Int32, reflect.Int64:
		return fmt.Sprintf("an integer that fits in %d bits", t.Bits())
	case reflect.Uint32:
		return "an integer that is not negative"
	case reflect.Float64:
		return "a number"
	case reflect.Slice:
		return "a list"
	default:
		return "a mapping of keys to values"
	}
}

// encode marshals values that were decoded from JSON, which can't fail.
func encode(value any) json.RawMessage {
	data, _ := json.Marshal(value)
	return data
}
