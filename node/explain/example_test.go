package explain_test

import (
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/nodekit/nodekit"
	"github.com/nodekit/nodekit/node/explain"
	"github.com/nodekit/nodekit/pod/store"
)

// A vendor's part adds a trouble of the node.
func ExampleExplainer_AddTroubles() {
	explainer, err := explain.New("node-1", store.New(), explain.Options{})
	if err != nil {
		log.Fatal(err)
	}
	explainer.AddTroubles(func() []nodekit.Trouble {
		return []nodekit.Trouble{{What: "Can't read the accelerator's temperature", Err: errors.New("no such device")}}
	})

	answer := httptest.NewRecorder()
	explainer.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, "/explain", nil))
	fmt.Print(answer.Body)
	// Output:
	// Node node-1 has 1 trouble and 0 stuck pods, of 0.
	//
	// Can't read the accelerator's temperature.
	//   last error: no such device
}
