package offline

import (
	"net/http"
	"regexp"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
)

// kinds has the resources that are cached.
var kinds = map[resource]schema.GroupVersionKind{
	configMaps:        {Version: "v1", Kind: "ConfigMap"},
	secrets:           {Version: "v1", Kind: "Secret"},
	serviceAccounts:   {Version: "v1", Kind: "ServiceAccount"},
	volumeClaims:      {Version: "v1", Kind: "PersistentVolumeClaim"},
	persistentVolumes: {Version: "v1", Kind: "PersistentVolume"},
	nodes:             {Version: "v1", Kind: "Node"},
	services:          {Version: "v1", Kind: "Service"},
	csiDrivers:        {Group: "storage.k8s.io", Version: "v1", Kind: "CSIDriver"},
	runtimeClasses:    {Group: "node.k8s.io", Version: "v1", Kind: "RuntimeClass"},
	resourceClaims:    {Group: "resource.k8s.io", Version: "v1", Kind: "ResourceClaim"},
}

// objectPath has the group, namespace, resource, name and subresource. A server's URL may have a path of its own.
var objectPath = regexp.MustCompile(`/(?:api|apis/([^/]+))/v1/(?:namespaces/([^/]+)/)?([a-z]+)(?:/([^/]+)(?:/([a-z]+))?)?$`)

type verb int

const (
	verbGet verb = iota
	verbList
	verbWatch
	verbToken
)

// query is a request whose answer a pod may need.
type query struct {
	verb verb
	// ref has no name for all Services or CSIDrivers.
	ref ref
	// continues means that it asks for a further page of a list.
	continues bool
	// pod and token are set for verbToken.
	pod   types.UID
	token tokenKey
}

// answerKind returns the kind of a successful answer to all but a watch.
func (q query) answerKind() string {
	switch q.verb {
	case verbToken:
		return "TokenRequest"
	case verbList:
		return kinds[q.ref.Resource].Kind + "List"
	default:
		return kinds[q.ref.Resource].Kind
	}
}

// queryOf reports false for a request that is no concern of the cache.
func queryOf(request *http.Request) (query, bool) {
	match := objectPath.FindStringSubmatch(request.URL.Path)
	if match == nil {
		return query{}, false
	}
	group, subresource := match[1], match[5]
	q := query{ref: ref{resource(match[3]), match[2], match[4]}}
	if kind, cached := kinds[q.ref.Resource]; !cached || kind.Group != group {
		return query{}, false
	}
	if request.Method == http.MethodPost && q.ref.Resource == serviceAccounts && subresource == "token" {
		return tokenQueryOf(request)
	}
	// A client may ask for a table, or for metadata alone.
	if request.Method != http.MethodGet || subresource != "" || strings.Contains(request.Header.Get("Accept"), ";as=") {
		return query{}, false
	}
	if q.ref.Name != "" {
		return q, true
	}

	parameters := request.URL.Query()
	q.verb, q.continues = verbList, parameters.Get("continue") != ""
	if parameters.Has("watch") {
		q.verb = verbWatch
	}
	selector, err := fields.ParseSelector(parameters.Get("fieldSelector"))
	if err != nil || parameters.Get("labelSelector") != "" {
		return query{}, false
	}
	if name, ok := selector.RequiresExactMatch(metav1.ObjectNameField); ok {
		q.ref.Name = name
		return q, len(selector.Requirements()) == 1
	}
	// Headless Services are in no pod's variables.
	selectsAll := selector.Empty() || selector.String() == "spec.clusterIP!="+v1.ClusterIPNone
	return q, selectsAll && q.ref.Resource.isListed() && q.ref.Namespace == ""
}
