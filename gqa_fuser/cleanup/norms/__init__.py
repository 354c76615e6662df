"""Leave few nodes beside attention: each norm and each activation as one operator, and no copies."""
