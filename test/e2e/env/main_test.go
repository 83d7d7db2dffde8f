//go:build e2e

// Package env tests what a pod's processes see of the world: variables, command line, host name,
// hosts file and resolver.
package env

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/nodekit/nodekit/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }
