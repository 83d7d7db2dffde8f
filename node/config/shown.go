package config

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/internal/redact"
)

// shown returns [Config.Flags].
func (f *Flags) shown(k v1beta1.KubeletConfiguration) map[string]string {
	// Whether a flag of the program's own is a secret can't be known. Of those that
	// nothing acts on, one is a password.
	kubelets := pflag.NewFlagSet("", pflag.ContinueOnError)
	AddFlags(kubelets)
	shown := map[string]string{}
	f.set.VisitAll(func(flag *pflag.Flag) {
		shown[flag.Name] = flag.Value.String()
		unknown := kubelets.Lookup(flag.Name) == nil || slices.Contains(inertFlags, flag.Name)
		if unknown && mayBeSecret(flag) {
			shown[flag.Name] = redact.Mark
		}
	})
	shown["node-labels"] = format(reflect.ValueOf(f.node.Labels), "")
	maps.Copy(shown, fieldFlags(k))
	return shown
}

// fieldFlags returns the flags that would give the fields their values.
func fieldFlags(k v1beta1.KubeletConfiguration) map[string]string {
	shown := map[string]string{}
	k.StaticPodURL = redact.URL(k.StaticPodURL)
	k.StaticPodURLHeader = redact.Header(k.StaticPodURLHeader)
	for _, field := range fields {
		if field.flag != "" {
			shown[field.flag] = format(field.in(&k), field.separator())
		}
	}
	return shown
}

func mayBeSecret(flag *pflag.Flag) bool {
	switch flag.Value.Type() {
	case "bool", "duration":
		return false
	default:
		return flag.Value.String() != ""
	}
}

// format returns a setting as its flag would be written. The separator is that of a [value].
func format(setting reflect.Value, separator string) string {
	setting = reflect.Indirect(setting)
	if !setting.IsValid() {
		return ""
	}
	between := ","
	switch typed := setting.Interface().(type) {
	case metav1.Duration:
		return typed.Duration.String()
	case resource.Quantity:
		return typed.String()
	case v1.Taint:
		return typed.ToString()
	case logsapi.VModuleItem:
		return fmt.Sprintf("%s=%d", typed.FilePattern, typed.Verbosity)
	case v1beta1.MemoryReservation:
		return fmt.Sprintf("%d:%s", typed.NumaNode, format(reflect.ValueOf(typed.Limits), ""))
	case []v1beta1.MemoryReservation:
		between = ";"
	}

	var items []string
	switch setting.Kind() {
	case reflect.Slice:
		for _, item := range setting.Seq2() {
			items = append(items, format(item, ""))
		}
	case reflect.Map:
		for key, item := range setting.Seq2() {
			items = append(items, key.String()+cmp.Or(separator, "=")+format(item, ""))
		}
		slices.Sort(items)
	default:
		return fmt.Sprint(setting.Interface())
	}
	return strings.Join(items, between)
}
