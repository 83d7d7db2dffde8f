// Package nodelabel says which labels a node may give itself. The API server refuses a
// whole update of the Node for one that it may not.
package nodelabel

import (
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
	kubeletapis "k8s.io/kubelet/pkg/apis"
)

// Check returns why a node can't give itself the label, or nil.
func Check(key, value string) error {
	if err := CheckSyntax(key, value); err != nil {
		return err
	}
	if inKubernetesNamespace(key) && !kubeletapis.IsKubeletLabel(key) {
		return fmt.Errorf("a node may not give itself %q; use a prefix of your own, or one of %s",
			key, strings.Join(kubeletapis.KubeletLabelNamespaces(), ", "))
	}
	return nil
}

// CheckSyntax returns why nobody could set the label, or nil.
func CheckSyntax(key, value string) error {
	if faults := SyntaxFaults(key, value); len(faults) > 0 {
		return fmt.Errorf("%.400q: %s", key+"="+value, faults[0])
	}
	return nil
}

// SyntaxFaults returns what is wrong with the form of a label, or of a taint.
func SyntaxFaults(key, value string) []string {
	return append(validation.IsQualifiedName(key), validation.IsValidLabelValue(value)...)
}

func inKubernetesNamespace(key string) bool {
	prefix, _, ok := strings.Cut(key, "/")
	return ok && (strings.HasSuffix("."+prefix, ".kubernetes.io") || strings.HasSuffix("."+prefix, ".k8s.io"))
}
