package server_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"

	"k8s.io/client-go/rest"
	kubeletconfig "k8s.io/kubelet/config/v1beta1"

	"github.com/nodekit/nodekit/node/server"
	"github.com/nodekit/nodekit/pod/store"
)

// With no certificate configured, the server makes its own. Whatever is added to
// it is closed to strangers.
func Example() {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	https, err := server.New("node-1", store.New(), server.Options{
		Config: &kubeletconfig.KubeletConfiguration{HealthzPort: new(int32(0))},
		Listen: func(string, string) (net.Listener, error) { return listener, nil },
	})
	if err != nil {
		log.Fatal(err)
	}
	https.Handle("GET /gpus", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, 8) }))

	ctx, stop := context.WithCancel(context.Background())
	stopped := make(chan error)
	go func() { stopped <- https.Run(ctx) }()

	client, err := rest.HTTPClientFor(&rest.Config{TLSClientConfig: rest.TLSClientConfig{Insecure: true}})
	if err != nil {
		log.Fatal(err)
	}
	response, err := client.Get("https://" + listener.Addr().String() + "/gpus")
	if err != nil {
		log.Fatal(err)
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	fmt.Print(response.StatusCode, " ", string(body))

	stop()
	fmt.Println(<-stopped)
	// Output:
	// 401 Unauthorized
	// <nil>
}
