package config

import (
	"cmp"
	"fmt"
	"reflect"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/kubelet/config/v1beta1"
)

// value is a pflag.Value that parses, in the kubelet's syntax, whatever type its
// target has. Lists and maps are separated by commas. All but the taints grow when the
// flag is repeated.
type value struct {
	target    reflect.Value
	separator string // between a map's keys and values, if not "="
	bareKeys  bool   // a key may come without its value
	text      string
}

func labelsValue(target *map[string]string) *value {
	return &value{target: reflect.ValueOf(target).Elem(), bareKeys: true}
}

func (v *value) String() string { return v.text }

func (v *value) Type() string {
	t := v.target.Type()
	if t == reflect.TypeFor[map[string][]string]() {
		return "name:value,..."
	}
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	switch t.Kind() {
	case reflect.Struct:
		return "duration"
	case reflect.Slice:
		return "list"
	case reflect.Map:
		return "key" + cmp.Or(v.separator, "=") + "value,..."
	default:
		return t.Kind().String()
	}
}

func (v *value) Set(text string) error {
	if headers, ok := v.target.Addr().Interface().(*map[string][]string); ok {
		addHeaders(headers, text)
		return nil
	}
	v.text = text
	if reservations, ok := v.target.Addr().Interface().(*[]v1beta1.MemoryReservation); ok {
		return addReservations(reservations, text)
	}
	if taints, ok := v.target.Addr().Interface().(*[]v1.Taint); ok {
		*taints = nil
	}
	kind := v.target.Kind()
	if kind != reflect.Slice && kind != reflect.Map {
		return parseScalar(v.target, text)
	}
	if kind == reflect.Map && v.target.IsNil() {
		v.target.Set(reflect.MakeMap(v.target.Type()))
	}
	for item := range strings.SplitSeq(text, ",") {
		if item = strings.TrimSpace(item); item == "" {
			continue
		}
		if err := v.add(item); err != nil {
			return err
		}
	}
	return nil
}

// add puts one item into a list or map.
func (v *value) add(item string) error {
	element := reflect.New(v.target.Type().Elem()).Elem()
	if v.target.Kind() == reflect.Slice {
		if err := parseScalar(element, item); err != nil {
			return err
		}
		v.target.Set(reflect.Append(v.target, element))
		return nil
	}
	separator := cmp.Or(v.separator, "=")
	key, text, ok := strings.Cut(item, separator)
	if !ok && !v.bareKeys {
		return fmt.Errorf("%q is not of the form key%svalue", item, separator)
	}
	if err := parseScalar(element, strings.TrimSpace(text)); err != nil {
		return fmt.Errorf("%s: %w", key, err)
	}
	v.target.SetMapIndex(reflect.ValueOf(strings.TrimSpace(key)), element)
	return nil
}

func parseScalar(target reflect.Value, text string) error {
	if target.Kind() == reflect.Pointer {
		target.Set(reflect.New(target.Type().Elem()))
		target = target.Elem()
	}
	var err error
	switch typed := target.Addr().Interface().(type) {
	case *v1.Taint:
		*typed, err = parseTaint(text)
		return err
	case *logsapi.VModuleItem:
		*typed = parseVModuleItem(text)
	case *metav1.Duration:
		typed.Duration, err = time.ParseDuration(text)
	case *bool:
		*typed, err = strconv.ParseBool(text)
	default:
		err = parseBasic(target, text)
	}
	if err != nil {
		return fmt.Errorf("must be %s", describeType(target.Type()))
	}
	return nil
}

// parseBasic parses a string or an integer of any named type.
func parseBasic(target reflect.Value, text string) error {
	switch {
	case target.CanInt():
		n, err := strconv.ParseInt(text, 0, target.Type().Bits())
		target.SetInt(n)
		return err
	case target.CanUint():
		n, err := strconv.ParseUint(text, 10, target.Type().Bits())
		target.SetUint(n)
		return err
	default:
		target.SetString(text)
		return nil
	}
}

func parseTaint(text string) (v1.Taint, error) {
	pair, effect, ok := strings.Cut(text, ":")
	if !ok {
		return v1.Taint{}, fmt.Errorf("%q is not of the form key=value:effect or key:effect", text)
	}
	key, value, _ := strings.Cut(pair, "=")
	return v1.Taint{Key: key, Value: value, Effect: v1.TaintEffect(effect)}, nil
}

// addReservations parses NUMA nodes' reserved memory, such as 0:memory=1Gi,hugepages-2Mi=4Mi;1:memory=2Gi.
func addReservations(reservations *[]v1beta1.MemoryReservation, text string) error {
	for item := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ';' }) {
		number, limits, _ := strings.Cut(item, ":")
		node, err := strconv.ParseInt(strings.TrimSpace(number), 10, 32)
		if err != nil {
			return fmt.Errorf("%q is not of the form 0:memory=1Gi", item)
		}
		reservation := v1beta1.MemoryReservation{NumaNode: int32(node), Limits: v1.ResourceList{}}
		for limit := range strings.SplitSeq(limits, ",") {
			name, amount, _ := strings.Cut(limit, "=")
			if reservation.Limits[v1.ResourceName(strings.TrimSpace(name))], err = resource.ParseQuantity(strings.TrimSpace(amount)); err != nil {
				return fmt.Errorf("%q is not of the form memory=1Gi", limit)
			}
		}
		*reservations = append(*reservations, reservation)
	}
	return nil
}
