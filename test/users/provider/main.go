// Provider is a virtual-kubelet provider that runs each container once, as a local
// process. virtual-kubelet's controllers talk to the API server. Of nodekit it uses
// only prober, status and pod/env.
package main

import (
	"context"
	"flag"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/virtual-kubelet/virtual-kubelet/node"
	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/record"

	"github.com/nodekit/nodekit/pod/env"
)

func main() {
	kubeconfig := flag.String("kubeconfig", "", "the `file` with the cluster's address and credentials")
	name := flag.String("name", "provider", "the node's `name`")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	client := must(kubernetes.NewForConfig(must(clientcmd.BuildConfigFromFlags("", *kubeconfig))))
	events := record.NewBroadcaster(record.WithContext(ctx))
	events.StartRecordingToSink(&corev1.EventSinkImpl{Interface: client.CoreV1().Events("")})
	recorder := events.NewRecorder(scheme.Scheme, v1.EventSource{Component: "provider", Host: *name})
	all := informers.NewSharedInformerFactory(client, 0)
	bound := informers.NewSharedInformerFactoryWithOptions(client, 0, informers.WithTweakListOptions(func(o *metav1.ListOptions) {
		o.FieldSelector = fields.OneTermEqualSelector("spec.nodeName", *name).String()
	}))
	core := all.Core().V1()

	provider := must(newProvider(recorder, env.Listers{
		ConfigMaps: core.ConfigMaps().Lister(), Secrets: core.Secrets().Lister(), Services: core.Services().Lister(),
	}))
	pods := must(node.NewPodController(node.PodControllerConfig{
		Provider: provider, PodClient: client.CoreV1(), EventRecorder: recorder, PodInformer: bound.Core().V1().Pods(),
		ConfigMapInformer: core.ConfigMaps(), SecretInformer: core.Secrets(), ServiceInformer: core.Services(),
		SkipDownwardAPIResolution: true, // pod/env does that.
	}))
	self := must(node.NewNodeController(node.NaiveNodeProvider{}, &v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: *name},
		Status:     v1.NodeStatus{Conditions: []v1.NodeCondition{{Type: v1.NodeReady, Status: v1.ConditionTrue}}},
	}, client.CoreV1().Nodes()))

	all.Start(ctx.Done())
	all.WaitForCacheSync(ctx.Done())
	bound.Start(ctx.Done())
	group, running := errgroup.WithContext(ctx)
	group.Go(func() error { return provider.probes.Run(running) })
	group.Go(func() error { return pods.Run(running, 4) })
	group.Go(func() error { return self.Run(running) })
	if err := group.Wait(); err != nil && ctx.Err() == nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
