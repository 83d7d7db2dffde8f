package apiclient_test

import (
	"context"
	"fmt"
	"log"

	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/nodekit/nodekit/node/apiclient"
)

func Example() {
	api, err := apiclient.New("node-1", apiclient.Options{Kubeconfig: "testdata/kubelet.conf"})
	if err != nil {
		log.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() { _ = api.Run(ctx) }()

	core, err := corev1.NewForConfig(api.Config())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(core.RESTClient().Get().Resource("pods").URL(), api.Config().ContentType)
	// Output: https://api.example.com:6443/api/v1/pods application/vnd.kubernetes.protobuf
}
