package slicesync

import (
	"k8s.io/client-go/kubernetes"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	resourceclient "k8s.io/client-go/kubernetes/typed/resource/v1"
	beta1client "k8s.io/client-go/kubernetes/typed/resource/v1beta1"
	beta2client "k8s.io/client-go/kubernetes/typed/resource/v1beta2"
)

// clientset is as much of a kubernetes.Interface as the resourceslice controller
// uses. A real one would make the linker keep the client of every API group. The
// controller asks for the nil clients below, but calls them only to look up an
// owner's UID or after a NotFound, and is given cause for neither.
type clientset struct {
	kubernetes.Interface
	slices *nodeSlices
}

func (c clientset) ResourceV1() resourceclient.ResourceV1Interface      { return v1Group{slices: c.slices} }
func (clientset) ResourceV1beta1() beta1client.ResourceV1beta1Interface { return beta1Group{} }
func (clientset) ResourceV1beta2() beta2client.ResourceV1beta2Interface { return beta2Group{} }
func (clientset) CoreV1() coreclient.CoreV1Interface                    { return nil }

// IsWatchListSemanticsUnSupported has the informer list and then watch. One node's
// slices are few, and not every API server can stream a list.
func (clientset) IsWatchListSemanticsUnSupported() bool { return true }

type v1Group struct {
	resourceclient.ResourceV1Interface
	slices *nodeSlices
}

func (g v1Group) ResourceSlices() resourceclient.ResourceSliceInterface {
	return client{slices: g.slices}
}

type beta1Group struct {
	beta1client.ResourceV1beta1Interface
}

func (beta1Group) ResourceSlices() beta1client.ResourceSliceInterface { return nil }

type beta2Group struct {
	beta2client.ResourceV1beta2Interface
}

func (beta2Group) ResourceSlices() beta2client.ResourceSliceInterface { return nil }
