package testbed

import (
	"context"
	"os"
	"path/filepath"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Create creates an object with a typed client, and returns what the API server made of it.
func Create[T any](t TB, client interface {
	Create(context.Context, T, metav1.CreateOptions) (T, error)
}, object T) T {
	t.Helper()
	ctx, cancel := patient()
	defer cancel()
	created, err := client.Create(ctx, object, metav1.CreateOptions{})
	must(t, err)
	return created
}

// WriteFile writes a file that any user of a container may read, and its directory.
func WriteFile(t TB, path, content string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(content), 0o644))
}

// ServingPair returns a certificate and key, in PEM, that the bed's API servers accept from a node at the address.
func ServingPair(t TB, ip string) (cert, key []byte) {
	t.Helper()
	pair, err := bed.ca.Server(ip)
	must(t, err)
	return pair.CertPEM, pair.KeyPEM
}
