package certs_test

import (
	"context"
	"log"
	"os"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/nodekit/nodekit/pod/certs"
)

func Example() {
	cluster := &rest.Config{Host: "https://127.0.0.1:6443"}
	node := &v1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node-1"}}
	certificates, err := certs.New(cluster, func() *v1.Node { return node }, certs.Options{})
	if err != nil {
		log.Fatal(err)
	}
	certificates.OnChange(func(pod types.UID) { log.Print("the files of pod ", pod, " are out of date") })

	// The first call for a pod starts a watch, and Forget ends it.
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", UID: "1"}}
	defer certificates.Forget(pod.UID)
	anchors, err := certificates.TrustAnchors(context.Background(), pod, &v1.ClusterTrustBundleProjection{Name: new("company-roots")})
	if err != nil {
		log.Fatal(err)
	}
	if err := os.WriteFile("ca.crt", anchors, 0o644); err != nil {
		log.Fatal(err)
	}
}
