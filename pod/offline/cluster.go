package offline

import (
	"bytes"
	"encoding/json"

	"k8s.io/apimachinery/pkg/util/sets"
)

// cluster has the objects that are read once for all pods: the Node, the Services and the
// CSIDrivers. Each pod's file has its own share of them, so that no file is needed by all.
type cluster struct {
	node json.RawMessage
	// items has the Services and CSIDrivers by their namespace's ref, and then by name.
	items map[ref]map[string]json.RawMessage
	// listed has the resources whose absent items are known not to exist.
	listed sets.Set[resource]
	// pages has the items of lists that are yet to be continued.
	pages map[resource][]savedObject
}

func newCluster() cluster {
	return cluster{items: map[ref]map[string]json.RawMessage{}, listed: sets.New[resource](), pages: map[resource][]savedObject{}}
}

// isListed reports whether a node follows all objects of a resource.
func (r resource) isListed() bool { return r == services || r == csiDrivers }

func (r ref) namespace() ref { return ref{Resource: r.Resource, Namespace: r.Namespace} }

func (c *cluster) get(r ref) json.RawMessage { return c.items[r.namespace()][r.Name] }

// set stores an item or, given nil, removes it.
func (c *cluster) set(r ref, essence json.RawMessage) (changed bool) {
	if bytes.Equal(c.get(r), essence) {
		return false
	}
	named := c.items[r.namespace()]
	if essence != nil {
		put(&named, r.Name, essence)
		c.items[r.namespace()] = named
		return true
	}
	delete(named, r.Name)
	if len(named) == 0 {
		delete(c.items, r.namespace())
	}
	return true
}

// addPage takes in a page of a list. The last one replaces all that was known of the resource.
func (c *cluster) addPage(r resource, items []savedObject, isFirst, isLast bool) {
	if !isFirst {
		items = append(c.pages[r], items...)
	}
	if !isLast {
		c.pages[r] = items
		return
	}
	delete(c.pages, r)
	for namespace := range c.items {
		if namespace.Resource == r {
			delete(c.items, namespace)
		}
	}
	for _, item := range items {
		c.set(item.ref, item.Object)
	}
	c.listed.Insert(r)
}

// all returns the items of a resource.
func (c *cluster) all(r resource) (items []json.RawMessage) {
	for namespace, named := range c.items {
		if namespace.Resource != r {
			continue
		}
		for _, item := range named {
			items = append(items, item)
		}
	}
	return items
}

// addShare adds to a record the objects that its pod needs.
func (c *cluster) addShare(r *record, needed sets.Set[ref]) {
	r.Node = c.node
	listed, found := sets.New[resource](), sets.New[ref]()
	for want := range needed {
		if !c.listed.Has(want.Resource) {
			continue
		}
		listed.Insert(want.Resource)
		for name := range c.items[want.namespace()] {
			if want.Name == "" || want.Name == name {
				found.Insert(ref{want.Resource, want.Namespace, name})
			}
		}
	}
	r.Listed = sets.List(listed)
	for item := range found {
		r.Objects = append(r.Objects, savedObject{item, c.get(item)})
	}
}

// restore adds a record's share. The oldest record must come first.
func (c *cluster) restore(r *record) {
	if r.Node != nil {
		c.node = r.Node
	}
	c.listed.Insert(r.Listed...)
	for _, object := range r.Objects {
		if object.Resource.isListed() {
			c.set(object.ref, object.Object)
		}
	}
}
