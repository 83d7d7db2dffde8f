package env_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1listers "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/nodekit/nodekit/pod/env"
)

// A provider resolves a container from plain listers, before and after its pod has an address.
func Example() {
	// An informer would keep this up to date.
	configMaps := cache.NewIndexer(cache.MetaNamespaceKeyFunc, nil)
	if err := configMaps.Add(&v1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "settings"},
		Data:       map[string]string{"PORT": "8080"},
	}); err != nil {
		log.Fatal(err)
	}
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web"},
		Spec: v1.PodSpec{Containers: []v1.Container{{
			Command: []string{"serve", "--listen=$(IP):$(PORT)"},
			EnvFrom: []v1.EnvFromSource{{ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: "settings"}}}},
			Env:     []v1.EnvVar{{Name: "IP", ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: "status.podIP"}}}},
		}}},
	}

	listers := env.Listers{ConfigMaps: corev1listers.NewConfigMapLister(configMaps)}
	for _, ips := range [][]netip.Addr{nil, {netip.MustParseAddr("10.0.0.7")}} {
		process, err := env.Resolve(context.Background(), pod, &pod.Spec.Containers[0], env.Inputs{Objects: listers, PodIPs: ips})
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(process.Command, process.Env, "awaiting:", process.AwaitingIP)
	}
	// Output:
	// [serve --listen=$(IP):8080] [{PORT 8080}] awaiting: [IP]
	// [serve --listen=10.0.0.7:8080] [{PORT 8080} {IP 10.0.0.7}] awaiting: []
}

func ExampleDNS_ForPod() {
	dns := env.DNS{
		ClusterServers: []netip.Addr{netip.MustParseAddr("10.96.0.10")},
		ClusterDomain:  "cluster.local",
		Node:           new(env.ParseResolvConf([]byte("nameserver 192.0.2.1\nsearch example.com\n"))),
	}
	config, _, err := dns.ForPod(&v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop"}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(config.Servers, config.Searches, config.Options)
	// Output:
	// [10.96.0.10] [shop.svc.cluster.local svc.cluster.local cluster.local example.com] [ndots:5]
}
